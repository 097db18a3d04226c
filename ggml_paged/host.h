// Reports how much host memory this process may use.
#ifndef GGML_PAGED_HOST_H
#define GGML_PAGED_HOST_H

#include "ggml_paged/common.h"

#ifdef __cplusplus
extern "C" {
#endif

// Gives the bytes of host memory that default sizes are chosen to fit: the variable GGML_PAGED_MEMORY, which is in MiB,
// or else the memory that is available now, within the limits of the process's cgroups.
// Fails with GGML_PAGED_INVALID_ARGUMENT if the variable is not a positive whole number.
GGML_PAGED_API enum ggml_paged_status ggml_paged_host_memory(int64_t * bytes);

#ifdef __cplusplus
}
#endif

#endif
