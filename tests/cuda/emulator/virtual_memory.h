// Emulates the driver's virtual memory management with the host's, so a kernel that touches a page that is not mapped
// faults. A page is a file named "emulator-page" in /proc/PID/maps, and starts full of NaN.
//
// EMULATOR_PAGE_BYTES replaces the page size of 2 MiB. EMULATOR_PAGE_LIMIT names a file with the most pages that may
// exist, which a test rewrites to play another program that takes and frees the GPU's memory.
#pragma once

#include <cstddef>
#include <cstdint>

enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_OUT_OF_MEMORY };
enum CUdevice_attribute { CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED };
enum CUmemAllocationGranularity_flags { CU_MEM_ALLOC_GRANULARITY_RECOMMENDED };
enum CUmemAllocationType { CU_MEM_ALLOCATION_TYPE_PINNED };
enum CUmemLocationType { CU_MEM_LOCATION_TYPE_DEVICE };
enum CUmemAccess_flags { CU_MEM_ACCESS_FLAGS_PROT_READWRITE };

using CUdevice = int;
using CUdeviceptr = uintptr_t;
using CUmemGenericAllocationHandle = uint64_t;

struct CUmemLocation {
    CUmemLocationType type;
    int id;
};

struct CUmemAllocationProp {
    CUmemAllocationType type;
    CUmemLocation location;
};

struct CUmemAccessDesc {
    CUmemLocation location;
    CUmemAccess_flags flags;
};

CUresult cuDeviceGet(CUdevice * device, int ordinal);
CUresult cuDeviceGetAttribute(int * value, CUdevice_attribute attribute, CUdevice device);
CUresult cuMemGetAllocationGranularity(size_t * bytes, const CUmemAllocationProp * properties,
                                       CUmemAllocationGranularity_flags option);
CUresult cuMemAddressReserve(CUdeviceptr * first, size_t bytes, size_t alignment, CUdeviceptr hint, uint64_t flags);
CUresult cuMemAddressFree(CUdeviceptr first, size_t bytes);
CUresult cuMemCreate(CUmemGenericAllocationHandle * page, size_t bytes, const CUmemAllocationProp * properties,
                     uint64_t flags);
CUresult cuMemRelease(CUmemGenericAllocationHandle page);
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle page, uint64_t flags);
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes);
CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc * accesses, size_t count);

namespace emulator {

// Returns one of the functions above, or null.
void * driver_function(const char * name);

} // namespace emulator
