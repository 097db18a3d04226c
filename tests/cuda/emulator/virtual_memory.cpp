#include "virtual_memory.h"

#include "driver.h"
#include "report.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>

namespace {

size_t page_bytes() {
    const char * given = std::getenv("EMULATOR_PAGE_BYTES");
    return given != nullptr ? std::stoull(given) : 2 << 20;
}

int64_t page_limit() {
    const char * path = std::getenv("EMULATOR_PAGE_LIMIT");
    int64_t limit = INT64_MAX;
    if (path != nullptr) {
        std::ifstream(path) >> limit;
    }
    return limit;
}

// A page exists for as long as its handle or a mapping holds a copy of `alive`.
struct Driver {
    std::mutex mutex;
    std::shared_ptr<int> alive = std::make_shared<int>();
    std::map<CUmemGenericAllocationHandle, std::shared_ptr<void>> by_handle;
    std::map<CUdeviceptr, std::shared_ptr<void>> by_address;
};

Driver & driver() {
    static auto * state = new Driver; // This is never freed, because ggml may free a buffer during exit.
    return *state;
}

void * pointer_to(CUdeviceptr address) {
    return reinterpret_cast<void *>(address); // NOLINT(performance-no-int-to-ptr)
}

void * reserve(void * address, size_t bytes) {
    return mmap(address, bytes, PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address != nullptr ? MAP_FIXED : 0), -1, 0);
}

CUresult result_of(bool succeeded) {
    return succeeded ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

} // namespace

CUresult cuDeviceGet(CUdevice * device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int * value, CUdevice_attribute, CUdevice) {
    *value = std::getenv("EMULATOR_NO_VIRTUAL_MEMORY") == nullptr ? 1 : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t * bytes, const CUmemAllocationProp *, CUmemAllocationGranularity_flags) {
    *bytes = page_bytes();
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr * first, size_t bytes, size_t, CUdeviceptr, uint64_t) {
    void * reserved = reserve(nullptr, bytes);
    *first = reinterpret_cast<CUdeviceptr>(reserved);
    return result_of(bytes % page_bytes() == 0 && reserved != MAP_FAILED);
}

CUresult cuMemAddressFree(CUdeviceptr first, size_t bytes) {
    return result_of(munmap(pointer_to(first), bytes) == 0);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle * page, size_t bytes, const CUmemAllocationProp *, uint64_t) {
    const std::scoped_lock lock(driver().mutex);
    if (driver().alive.use_count() - 1 >= page_limit()) {
        emulator::count("refused pages");
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    emulator::count(gettid() == getpid() ? "pages made on the main thread" : "pages made on other threads");
    const int file = memfd_create("emulator-page", MFD_CLOEXEC);
    const std::string nans(bytes, '\xff');
    *page = file;
    driver().by_handle[*page] = std::make_shared<std::shared_ptr<int>>(driver().alive);
    return result_of(bytes == page_bytes() && write(file, nans.data(), bytes) == static_cast<ssize_t>(bytes));
}

CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
    const std::scoped_lock lock(driver().mutex);
    return result_of(driver().by_handle.erase(page) == 1 && close(static_cast<int>(page)) == 0);
}

// As on a GPU, a page that has just been mapped is of no use until cuMemSetAccess.
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle page, uint64_t) {
    const std::scoped_lock lock(driver().mutex);
    return result_of(driver().by_address.emplace(address, driver().by_handle.at(page)).second &&
                     mmap(pointer_to(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, static_cast<int>(page), 0) !=
                         MAP_FAILED);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    const std::scoped_lock lock(driver().mutex);
    return result_of(driver().by_address.erase(address) == 1 && reserve(pointer_to(address), bytes) != MAP_FAILED);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *, size_t) {
    return result_of(mprotect(pointer_to(address), bytes, PROT_READ | PROT_WRITE) == 0);
}

void * emulator::driver_function(const char * name) {
#define FUNCTION(function)                                                                                             \
    {                                                                                                                  \
        #function, reinterpret_cast<void *>(function)                                                                  \
    }
    const std::map<std::string, void *> functions = {
        FUNCTION(cuDeviceGet),
        FUNCTION(cuDeviceGetAttribute),
        FUNCTION(cuMemGetAllocationGranularity),
        FUNCTION(cuMemAddressReserve),
        FUNCTION(cuMemAddressFree),
        FUNCTION(cuMemCreate),
        FUNCTION(cuMemRelease),
        FUNCTION(cuMemMap),
        FUNCTION(cuMemUnmap),
        FUNCTION(cuMemSetAccess),
    };
#undef FUNCTION
    const auto found = functions.find(name);
    return found != functions.end() ? found->second : nullptr;
}
