#include "cpp/common/host/share.h"

#include "cpp/common/arguments.h"
#include "cpp/common/memory.h"
#include "ggml_paged/host.h"

#include <charconv>
#include <cstdlib>
#include <optional>

namespace ggml_paged {
namespace {

std::optional<int32_t> positive_variable(const char * name) {
    const char * text = std::getenv(name);
    if (text == nullptr || *text == '\0') {
        return std::nullopt;
    }
    int32_t value = 0;
    if (*std::from_chars(text, text + std::strlen(text), value).ptr != '\0' || value < 1) {
        fail(GGML_PAGED_INVALID_ARGUMENT, name, " is '", text, "' but must be a whole number from 1 to ", INT32_MAX);
    }
    return value;
}

} // namespace

int32_t replica_count() {
    return positive_variable("GGML_PAGED_REPLICAS").value_or(1);
}

int64_t host_memory_bytes(int64_t allocated_bytes) {
    const std::optional<int32_t> mib = positive_variable("GGML_PAGED_MEMORY");
    return mib ? int64_t{*mib} << 20 : available_host_bytes() + allocated_bytes;
}

} // namespace ggml_paged

ggml_paged_status ggml_paged_host_memory(int64_t * bytes) {
    return ggml_paged::guard([&] { ggml_paged::required(bytes, "bytes") = ggml_paged::host_memory_bytes(); });
}
