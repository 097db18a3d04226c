#include "cpp/attention/gpu/backend.h"

#include "cpp/attention/gpu/launch.h"
#include "cpp/attention/gpu/node.h"
#include "cpp/attention/gpu/self_check.h"
#include "cpp/attention/gpu/tables.h"
#include "cpp/attention/kernel_names.h"
#include "cpp/attention/reference.h"
#include "cpp/common/error.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <tuple>

namespace ggml_paged::gpu {
namespace {

// Returns how many thread blocks to launch: at most what the GPU runs at once, since a second wave would double the
// time. Each block needs memory for softmax states, so an SM gets only enough blocks to hide the memory's latency.
int32_t resident_blocks(int32_t device, Kernel kernel, const Shape & shape) {
    constexpr int32_t max_blocks_per_sm = 4;
    static std::mutex mutex;
    static std::map<std::tuple<int32_t, Kernel, int32_t, int32_t>, int32_t> known;
    const std::scoped_lock lock(mutex);
    const std::tuple key(device, kernel, shape.k_dim, shape.v_dim);
    if (known.count(key) == 0) {
        const DeviceGuard device_guard(device);
        known.emplace(key, std::clamp(runtime().occupancy(kernel, shape.k_dim, shape.v_dim), 1, max_blocks_per_sm));
    }
    return known.at(key) * describe(device).multiprocessors;
}

std::optional<Kernel> kernel_named(const char * name) {
    if (name == nullptr || *name == '\0') {
        return std::nullopt;
    }
    if (!is_cuda_kernel(name)) {
        fail(GGML_PAGED_UNSUPPORTED, "the kernel is '", name, "', but a GPU can run only ", cuda_tensor_kernel, ", ",
             cuda_plain_kernel);
    }
    return std::string_view(name) == cuda_plain_kernel ? Kernel::plain : Kernel::tensor;
}

bool environment_prefers_plain() {
    const char * name = std::getenv("GGML_PAGED_KERNEL");
    return name != nullptr && std::string_view(name) == cuda_plain_kernel;
}

void warn_of_plain(const Arguments & a, const std::string & reason) {
    const auto text = [](const KvRows & rows) {
        return std::to_string(rows.dim) + " x " + ggml_type_name(ggml_type_of(rows.type));
    };
    warn_once("heads of K " + text(a.k) + " and V " + text(a.v) +
              " run on the plain CUDA kernel, not the faster tensor-core one: " + reason);
}

} // namespace

GpuBackend::GpuBackend(const ggml_paged_plan_params & params)
    : Backend(params), device_(params.cuda_device), info_(describe(device_)),
      required_kernel_(kernel_named(params.kernel)),
      prefers_plain_(required_kernel_ ? required_kernel_ == Kernel::plain : environment_prefers_plain()),
      latest_kernel_(prefers_plain_ || !info_.runs_tensor_kernel ||
                             std::max(shape().k_dim, shape().v_dim) > max_tensor_dim
                         ? Kernel::plain
                         : Kernel::tensor),
      grid_(grid_for(shape(), info_.architecture, resident_blocks(device_, latest_kernel_, shape()))) {
    GpuBackend::set(Batch{});
}

const char * GpuBackend::kernel_name() const {
    return latest_kernel_ == Kernel::plain ? cuda_plain_kernel : cuda_tensor_kernel;
}

void GpuBackend::set(const Batch & batch) {
    next_sequences_.read(shape(), batch);
    tables_ = write_tables(shape(), grid_, next_sequences_);
    std::swap(sequences_, next_sequences_);
    tables_are_uploaded_ = false;
}

void GpuBackend::run(const Operands & operands, int32_t thread, int32_t threads) noexcept {
    if (thread == 0) {
        warn_once("attention that was planned for a GPU runs on the CPU, and slowly: put its node on a CUDA back end "
                  "that has our hooks");
        count_run();
    }
    reference_attention(shape(), operands, sequences_, thread, threads);
}

Kernel GpuBackend::choose_kernel(const Arguments & arguments) {
    check_alignment(arguments);
    if (prefers_plain_) {
        return latest_kernel_ = Kernel::plain;
    }
    const char * reason = info_.runs_tensor_kernel ? why_not_tensor(arguments)
                                                   : "it needs a GPU of sm_80 or later, and a build for that GPU";
    if (reason == nullptr && !tensor_kernel_passes_self_check(device_, arguments.k, arguments.v)) {
        reason = "it failed its self-check on this GPU";
    }
    if (reason == nullptr) {
        return latest_kernel_ = Kernel::tensor;
    }
    if (required_kernel_) {
        fail(GGML_PAGED_UNSUPPORTED, "the kernel ", cuda_tensor_kernel, " cannot take these heads: ", reason);
    }
    warn_of_plain(arguments, reason);
    return latest_kernel_ = Kernel::plain;
}

void GpuBackend::launch(Kernel kernel, Arguments arguments, void * stream) const {
    check_alignment(arguments);
    if (kernel == Kernel::tensor) {
        if (const char * reason =
                runtime().current_device() == device_ ? why_not_tensor(arguments) : "the plan is for another GPU") {
            warn_of_plain(arguments, reason);
            kernel = Kernel::plain;
        }
    }
    runtime().attend(kernel, arguments, stream);
    count_run();
}

void GpuBackend::compute(const Node & node, float * result, void * stream) {
    Arguments arguments = arguments_of(node, result);
    const Kernel kernel = choose_kernel(arguments);
    const DeviceGuard device_guard(device_);
    if (!tables_are_uploaded_) {
        uploaded_tables_.reserve(sizeof(int32_t) * tables_.size());
        runtime().copy(uploaded_tables_.as<void>(), tables_.data(), sizeof(int32_t) * tables_.size(), stream);
        tables_are_uploaded_ = true;
    }
    states_.reserve(state_bytes(grid_, shape().v_dim));
    arguments.grid = grid_;
    arguments.tables = uploaded_tables_.as<int32_t>();
    arguments.slopes = upload_per_head(arguments.slopes, 0, stream);
    arguments.sinks = upload_per_head(arguments.sinks, 1, stream);
    place_states(arguments, states_.as<void>());
    launch(kernel, arguments, stream);
}

const float * GpuBackend::upload_per_head(const float * values, int32_t index, void * stream) {
    if (values == nullptr) {
        return nullptr;
    }
    const size_t heads = shape().heads;
    uploaded_per_head_.reserve(2 * sizeof(float) * heads);
    float * to = uploaded_per_head_.as<float>() + index * heads;
    runtime().copy(to, values, sizeof(float) * heads, stream);
    return to;
}

} // namespace ggml_paged::gpu
