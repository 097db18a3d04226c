// Computes a graph on ggml's CPU back end.
#pragma once

#include "cpp/common/error.h"

#include <ggml-backend.h>
#include <ggml-cpp.h>

namespace ggml_paged {

// The back end is reached through ggml's registry, because ggml may load it at run time.
class GgmlCpu {
public:
    GgmlCpu() : backend_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)) {
        if (!backend_) {
            fail(GGML_PAGED_UNSUPPORTED, "ggml has no CPU back end: call ggml_backend_load_all first");
        }
    }

    void compute(ggml_cgraph * graph, int32_t threads) const {
        ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend_.get()));
        void * set_threads = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads");
        reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(backend_.get(), threads);
        if (const ggml_status status = ggml_backend_graph_compute(backend_.get(), graph);
            status != GGML_STATUS_SUCCESS) {
            fail(status == GGML_STATUS_ALLOC_FAILED ? GGML_PAGED_OUT_OF_MEMORY : GGML_PAGED_INTERNAL,
                 "ggml could not compute the graph: ", ggml_status_to_string(status));
        }
    }

private:
    ggml_backend_ptr backend_;
};

} // namespace ggml_paged
