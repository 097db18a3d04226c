#include "cpp/common/memory.h"

#include "cpp/common/windows/api.h"

#include <algorithm>

namespace ggml_paged {

// Windows refuses an allocation past its commit limit, however much physical memory is free.
int64_t available_host_bytes(const std::string & /*root*/) {
    MEMORYSTATUSEX status{};
    status.dwLength = sizeof(status);
    return GlobalMemoryStatusEx(&status) ? static_cast<int64_t>(std::min(status.ullAvailPhys, status.ullAvailPageFile))
                                         : 0;
}

} // namespace ggml_paged
