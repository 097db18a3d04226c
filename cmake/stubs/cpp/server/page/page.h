// Under -DGGML_PAGED=OFF, llama-server has no page of ours.
#pragma once

#include "cpp/server/metrics.h"

namespace ggml_paged::hooks {
constexpr auto serves_page = [](auto &&...) { return false; };
} // namespace ggml_paged::hooks
