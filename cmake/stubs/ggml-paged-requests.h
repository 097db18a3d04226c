// The hooks of llama-server's routes under -DGGML_PAGED=OFF.
#pragma once

#include "server-task.h"

namespace ggml_paged {
constexpr auto defer_signal = [](auto &...) { return false; };
} // namespace ggml_paged

namespace ggml_paged::hooks {

constexpr auto request_options = [](auto &) { return RequestOptions(); };
constexpr auto enforce_chat_schema = [](auto &) {};
constexpr auto read_request = [](auto &&...) {};
constexpr auto copy_request_fields = [](auto &...) {};
constexpr auto apply_request_fields = [](auto &...) {};
constexpr auto is_secret = [](auto &) { return false; };
constexpr auto add_retry_after = [](auto &...) {};
constexpr auto add_props = [](auto &...) {};
constexpr auto add_timings = [](auto &...) {};
constexpr auto add_echo_to_stream = [](auto &...) {};
constexpr auto refuse_if_stopped = [](auto &) {};
constexpr auto add_echo = [](auto &...) {};

} // namespace ggml_paged::hooks
