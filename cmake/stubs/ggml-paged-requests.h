// The hooks of llama-server's routes under -DGGML_PAGED=OFF.
#pragma once

#include "server-task.h"

namespace ggml_paged::hooks {

constexpr auto request_options = [](auto &) { return RequestOptions(); };
constexpr auto copy_request_fields = [](auto &...) {};
constexpr auto apply_request_fields = [](auto &...) {};
constexpr auto add_retry_after = [](auto &...) {};
constexpr auto read_echo = [](auto &...) {};
constexpr auto add_echo = [](auto &...) {};

} // namespace ggml_paged::hooks
