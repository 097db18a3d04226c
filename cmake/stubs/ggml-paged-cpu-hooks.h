// The hook of ggml-cpu.c under -DGGML_PAGED=OFF.
#pragma once

#define ggml_paged_cpu_takes(params, node) 0
