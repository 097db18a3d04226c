// Under -DGGML_PAGED=OFF, llama-server's /metrics gains no line.
#pragma once

#include <string>

namespace ggml_paged {

struct CacheReport {};
struct ServerStats {};

inline std::string as_metrics(const ServerStats &) {
    return {};
}

} // namespace ggml_paged
