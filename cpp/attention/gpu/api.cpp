// Implements ggml_paged/cuda.h, apart from the pool, which is in pool.cpp.
#include "cpp/attention/gpu/node.h"
#include "cpp/common/arguments.h"
#include "ggml_paged/cuda.h"

#include <ggml-backend.h>

#include <map>
#include <mutex>

using namespace ggml_paged;

namespace {

const std::vector<int32_t> & tables_of(const ggml_paged_plan * plan) {
    const std::vector<int32_t> * tables = required(plan, "plan").device_tables();
    if (tables == nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the plan is for the CPU, which needs no tables: set its cuda_device");
    }
    return *tables;
}

} // namespace

ggml_paged_status ggml_paged_cuda_device_count(int32_t * count) {
    return guard([&] {
        required(count, "count");
        *count = gpu::runtime().device_count();
    });
}

ggml_paged_status ggml_paged_cuda_device_of(ggml_backend_device * backend_device, int32_t * device) {
    return guard([&] {
        int32_t & out = required(device, "device");
        require_array(backend_device, 1, "backend_device");
        ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(backend_device);
        static std::mutex mutex;
        static std::map<ggml_backend_dev_t, ggml_backend_dev_props> cache; // ggml takes a millisecond to give these.
        const std::scoped_lock lock(mutex);
        ggml_backend_dev_props & properties = cache[backend_device];
        if (properties.device_id == nullptr && registry != nullptr &&
            std::string(ggml_backend_reg_name(registry)) == "CUDA") {
            ggml_backend_dev_get_props(backend_device, &properties);
        }
        if (properties.device_id == nullptr) {
            fail(GGML_PAGED_UNSUPPORTED, ggml_backend_dev_name(backend_device), " is not a CUDA device");
        }
        // ggml may show one GPU as several devices, and then adds "-v" and a number to its PCI address.
        const std::string address = properties.device_id;
        out = gpu::runtime().device_at(address.substr(0, address.find("-v")).c_str());
    });
}

ggml_paged_status ggml_paged_cuda_tables_length(const ggml_paged_plan * plan, int64_t * length) {
    return guard([&] { required(length, "length") = static_cast<int64_t>(tables_of(plan).size()); });
}

ggml_paged_status ggml_paged_cuda_write_tables(const ggml_paged_plan * plan, ggml_tensor * tables) {
    return guard([&] {
        const std::vector<int32_t> & words = tables_of(plan);
        gpu::check_tables(tables);
        if (tables->buffer == nullptr || tables->data == nullptr) {
            fail(GGML_PAGED_OUT_OF_ORDER, "cuda_tables has no memory yet: allocate the graph first");
        }
        if (words.size() > static_cast<size_t>(tables->ne[0])) {
            fail(GGML_PAGED_TOO_LARGE, "the batch's tables have ", words.size(), " elements but cuda_tables holds ",
                 tables->ne[0], ": build the graph on a longer one");
        }
        ggml_backend_tensor_set(tables, words.data(), 0, sizeof(int32_t) * words.size());
    });
}

ggml_paged_status ggml_paged_cuda_wait(int32_t device, void * stream) {
    return guard([&] {
        const gpu::DeviceGuard device_guard(device);
        gpu::runtime().wait(stream);
    });
}
