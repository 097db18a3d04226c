// Implements VirtualMemory for runtime.cu. The driver's functions are looked up at run time, so that the library loads
// on a machine with no driver.
#pragma once

#include "cpp/common/error.h"
#include "cuda/runtime.h"

#include <device.h>

namespace ggml_paged::gpu {

class DriverMemory final : public VirtualMemory {
public:
    void require_support() const {
        CUdevice device = 0;
        int is_supported = 0;
        check(get_device_(&device, current_device()), "find the GPU");
        check(get_attribute_(&is_supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device),
              "describe the GPU");
        if (is_supported == 0) {
            fail(GGML_PAGED_UNSUPPORTED, "this GPU has no virtual memory management");
        }
    }

    size_t page_bytes() const override {
        const CUmemAllocationProp properties = on_current_device();
        size_t bytes = 0;
        check(get_granularity_(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED), "give its page size");
        return bytes;
    }

    char * reserve_addresses(size_t bytes) const override {
        CUdeviceptr first = 0;
        check(reserve_(&first, bytes, 0, 0, 0), "reserve addresses");
        return reinterpret_cast<char *>(first); // NOLINT(performance-no-int-to-ptr): the driver's pointers are integers
    }

    void release_addresses(char * first, size_t bytes) const noexcept override { free_(as_integer(first), bytes); }

    std::optional<Page> create_page(size_t bytes) const override {
        const CUmemAllocationProp properties = on_current_device();
        CUmemGenericAllocationHandle page = 0;
        const CUresult result = create_(&page, bytes, &properties, 0);
        if (result == CUDA_ERROR_OUT_OF_MEMORY) {
            return std::nullopt;
        }
        check(result, "allocate a page");
        return page;
    }

    void release_page(Page page) const noexcept override { release_(page); }

    void map(char * address, size_t bytes, Page page) const override {
        const CUmemAccessDesc access = {on_current_device().location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        check(map_(as_integer(address), bytes, 0, page, 0), "map a page");
        const CUresult result = set_access_(as_integer(address), bytes, &access, 1);
        if (result != CUDA_SUCCESS) {
            unmap(address, bytes);
        }
        check(result, "give access to a page");
    }

    void unmap(char * address, size_t bytes) const noexcept override { unmap_(as_integer(address), bytes); }

private:
    template <typename Function>
    class Call {
    public:
        explicit Call(const char * name) : function_(reinterpret_cast<Function *>(driver_function(name))) {
            if (function_ == nullptr) {
                cudaGetLastError(); // Clear the error, or a later call would report it again.
                fail(GGML_PAGED_UNSUPPORTED, "the CUDA driver lacks ", name);
            }
        }

        template <typename... Values>
        CUresult operator()(Values... values) const {
            return function_(values...);
        }

    private:
        Function * function_;
    };

    static void check(CUresult result, const char * action) {
        if (result != CUDA_SUCCESS) {
            fail(result == CUDA_ERROR_OUT_OF_MEMORY ? GGML_PAGED_OUT_OF_MEMORY : GGML_PAGED_INTERNAL,
                 "the CUDA driver could not ", action, ": error ", static_cast<int>(result));
        }
    }

    static CUdeviceptr as_integer(char * address) { return reinterpret_cast<CUdeviceptr>(address); }
    static int current_device() { return compiled_runtime().current_device(); }

    static CUmemAllocationProp on_current_device() {
        CUmemAllocationProp properties = {};
        properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.id = current_device();
        return properties;
    }

    Call<decltype(cuDeviceGet)> get_device_{"cuDeviceGet"};
    Call<decltype(cuDeviceGetAttribute)> get_attribute_{"cuDeviceGetAttribute"};
    Call<decltype(cuMemGetAllocationGranularity)> get_granularity_{"cuMemGetAllocationGranularity"};
    Call<decltype(cuMemAddressReserve)> reserve_{"cuMemAddressReserve"};
    Call<decltype(cuMemAddressFree)> free_{"cuMemAddressFree"};
    Call<decltype(cuMemCreate)> create_{"cuMemCreate"};
    Call<decltype(cuMemRelease)> release_{"cuMemRelease"};
    Call<decltype(cuMemMap)> map_{"cuMemMap"};
    Call<decltype(cuMemUnmap)> unmap_{"cuMemUnmap"};
    Call<decltype(cuMemSetAccess)> set_access_{"cuMemSetAccess"};
};

} // namespace ggml_paged::gpu
