#include "cpp/attention/gpu/backend.h"

#include "cpp/attention/cpu/kernels.h"
#include "cpp/attention/gpu/launch.h"
#include "cpp/attention/gpu/node.h"
#include "cpp/attention/gpu/self_check.h"
#include "cpp/attention/gpu/tables.h"
#include "cpp/attention/reference.h"
#include "cpp/common/error.h"

#include <cstdlib>
#include <map>
#include <mutex>

namespace ggml_paged::gpu {
namespace {

// Asking CUDA takes a millisecond, and llama.cpp makes a plan with each graph.
Card describe(int32_t card) {
    static std::mutex mutex;
    static std::map<int32_t, Card> known;
    const std::scoped_lock lock(mutex);
    if (known.count(card) == 0) {
        const OnCard on_card(card);
        known.emplace(card, runtime().describe());
    }
    return known.at(card);
}

std::optional<Kernel> kernel_named(const char * name) {
    if (name == nullptr || *name == '\0') {
        return std::nullopt;
    }
    if (!is_cuda_kernel(name)) {
        fail(GGML_PAGED_UNSUPPORTED, "the kernel is '", name, "', but a card can run only ", cuda_tensor_kernel, ", ",
             cuda_plain_kernel);
    }
    return std::string_view(name) == cuda_plain_kernel ? Kernel::plain : Kernel::tensor;
}

bool environment_prefers_plain() {
    const char * name = std::getenv("GGML_PAGED_KERNEL");
    if (name == nullptr || !is_cuda_kernel(name)) {
        ggml_paged::choose_kernel(nullptr, Shape{}); // refuses a name that is no kernel at all
        return false;
    }
    return kernel_named(name) == Kernel::plain;
}

void warn_of_plain(const Arguments & a, const std::string & reason) {
    const auto text = [](const Rows & rows) {
        return std::to_string(rows.dim) + " x " + ggml_type_name(ggml_type_of(rows.type));
    };
    warn_once("heads of K " + text(a.k) + " and V " + text(a.v) +
              " run on the plain CUDA kernel, not the faster tensor-core one: " + reason);
}

} // namespace

GpuBackend::GpuBackend(const ggml_paged_plan_params & params)
    : Backend(params), card_(params.cuda_device), description_(describe(card_)),
      grid_(grid_for(shape(), description_.multiprocessors)), demanded_(kernel_named(params.kernel)),
      prefers_plain_(demanded_ ? demanded_ == Kernel::plain : environment_prefers_plain()),
      latest_kernel_(prefers_plain_ || !description_.runs_tensor_kernel ? Kernel::plain : Kernel::tensor) {
    GpuBackend::set(Batch{});
}

const char * GpuBackend::kernel_name() const {
    return latest_kernel_ == Kernel::plain ? cuda_plain_kernel : cuda_tensor_kernel;
}

void GpuBackend::set(const Batch & batch) {
    spare_sequences_.read(shape(), batch);
    tables_ = write_tables(shape(), grid_, spare_sequences_);
    std::swap(sequences_, spare_sequences_);
    uploaded_ = false;
}

void GpuBackend::run(const Operands & operands, int32_t thread, int32_t threads) noexcept {
    if (thread == 0) {
        warn_once("attention that was planned for a card runs on the CPU, and slowly: put its node on a CUDA back end "
                  "that has our hooks");
        count_run();
    }
    reference_attention(shape(), operands, sequences_, thread, threads);
}

Kernel GpuBackend::choose_kernel(const Arguments & operands) {
    check_alignment(operands);
    if (prefers_plain_) {
        return latest_kernel_ = Kernel::plain;
    }
    const char * reason = description_.runs_tensor_kernel
                              ? why_not_tensor(operands)
                              : "it needs a card of sm_80 or later, and a build for that card";
    if (reason == nullptr && !tensor_kernel_is_sound(card_, operands.k, operands.v)) {
        reason = "it failed its check on this card";
    }
    if (reason == nullptr) {
        return latest_kernel_ = Kernel::tensor;
    }
    if (demanded_) {
        fail(GGML_PAGED_UNSUPPORTED, "the kernel ", cuda_tensor_kernel, " cannot take these heads: ", reason);
    }
    warn_of_plain(operands, reason);
    return latest_kernel_ = Kernel::plain;
}

void GpuBackend::launch(Kernel kernel, Arguments arguments, void * stream) const {
    check_alignment(arguments);
    if (kernel == Kernel::tensor) {
        if (const char * reason =
                runtime().current_device() == card_ ? why_not_tensor(arguments) : "the plan is for another card") {
            warn_of_plain(arguments, reason);
            kernel = Kernel::plain;
        }
    }
    runtime().attend(kernel, arguments, stream);
    count_run();
}

void GpuBackend::compute(const Node & node, float * result, void * stream) {
    Arguments operands = arguments_of(node, result);
    const Kernel kernel = choose_kernel(operands);
    const OnCard on_card(card_);
    if (!uploaded_) {
        card_tables_.reserve(sizeof(int32_t) * tables_.size());
        runtime().copy(card_tables_.as<void>(), tables_.data(), sizeof(int32_t) * tables_.size(), stream);
        uploaded_ = true;
    }
    card_states_.reserve(state_bytes(grid_, shape().v_dim));
    operands.grid = grid_;
    operands.tables = card_tables_.as<int32_t>();
    operands.slopes = upload_per_head(operands.slopes, 0, stream);
    operands.sinks = upload_per_head(operands.sinks, 1, stream);
    place_states(operands, card_states_.as<void>());
    launch(kernel, operands, stream);
}

const float * GpuBackend::upload_per_head(const float * values, int32_t index, void * stream) {
    if (values == nullptr) {
        return nullptr;
    }
    const size_t heads = shape().heads;
    card_per_head_.reserve(2 * sizeof(float) * heads);
    float * to = card_per_head_.as<float>() + index * heads;
    runtime().copy(to, values, sizeof(float) * heads, stream);
    return to;
}

} // namespace ggml_paged::gpu
