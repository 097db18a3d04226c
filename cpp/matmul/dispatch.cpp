#include "cpp/matmul/dispatch.h"

#include "cpp/common/error.h"
#include "cpp/common/ggml_cpu.h"
#include "cpp/matmul/tagging.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <set>

namespace ggml_paged {
namespace {

// Returns the fewest tokens for which our kernel is faster than ggml's, as `ggml-paged bench matmul` found. On AVX-512,
// ggml may multiply bf16 with instructions of its own, which beat our kernel at any size.
int64_t min_tokens(Int8Isa isa, WeightFormat format, const ggml_tensor & node) {
    const bool is_avx512 = isa == Int8Isa::avx512 || isa == Int8Isa::avx512_vnni;
    const bool routes_one_token = node.op == GGML_OP_MUL_MAT_ID && node.ne[2] == 1;
    switch (format) {
        case WeightFormat::f16: return is_avx512 ? 64 : 32;
        case WeightFormat::bf16: return is_avx512 ? INT64_MAX : 16;
        case WeightFormat::q6_k: return 2;
        case WeightFormat::q8_0:
        case WeightFormat::q4_k:
        case WeightFormat::q4_k_x8: return is_avx512 && routes_one_token ? 2 : 1;
        default: return 1;
    }
}

// Multiplies the first rows of the weights by made-up tokens, with `runner` or, if that is null, with ggml's kernels.
std::vector<float> multiply_first_rows(ggml_tensor weights, WeightFormat format, int64_t tokens,
                                       MatmulRunner * runner) {
    weights.op = GGML_OP_NONE;
    weights.buffer = buffer_of(weights);
    std::fill(std::begin(weights.src), std::end(weights.src), nullptr);
    weights.ne[1] = min_weight_rows;
    weights.ne[2] = weights.ne[3] = 1;

    std::vector<float> x(tokens * weights.ne[0]);
    for (size_t i = 0; i < x.size(); ++i) {
        x[i] = static_cast<float>(i * i % 251) / 125 - 1;
    }
    std::vector<float> result(tokens * weights.ne[1]);
    const ggml_context_ptr context(
        ggml_init({2 * ggml_tensor_overhead() + ggml_graph_overhead_custom(4, false), nullptr, true}));
    ggml_tensor * node =
        ggml_mul_mat(context.get(), &weights, ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, weights.ne[0], tokens));
    node->src[1]->data = x.data();
    node->data = result.data();
    if (runner != nullptr) {
        runner->tag(*node, format);
    }
    ggml_cgraph * graph = ggml_new_graph_custom(context.get(), 4, false);
    ggml_build_forward_expand(graph, node);
    GgmlCpu().compute(graph, 1);
    return result;
}

// The tolerance admits a ggml that rounds activations in another way. A misread layout is off by about 100%.
bool is_close(const std::vector<float> & actual, const std::vector<float> & expected) {
    double squares = 0;
    double scale = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
        squares += std::pow(actual[i] - expected[i], 2);
        scale += std::pow(expected[i], 2);
    }
    return squares <= 0.02 * 0.02 * scale;
}

} // namespace

MatmulDispatch::MatmulDispatch() {
    const char * variable = std::getenv("GGML_PAGED_MATMUL");
    const std::string wanted = variable != nullptr ? variable : "";
    std::string choices;
    for (const Int8Isa isa : supported_int8_isas()) {
        if (wanted.empty() || wanted == name_of(isa)) {
            isa_ = isa;
            runner_ = std::make_unique<MatmulRunner>(kernel_table(isa));
            return;
        }
        choices += std::string(name_of(isa)) + ", ";
    }
    if (!wanted.empty() && wanted != "stock") {
        fail(GGML_PAGED_INVALID_ARGUMENT, "GGML_PAGED_MATMUL is '", wanted, "' but this CPU runs only: ", choices,
             "stock");
    }
}

void MatmulDispatch::take_if_faster(ggml_tensor & node) {
    const std::optional<WeightFormat> format = MatmulRunner::format_for(node);
    if (format && MatmulRunner::tokens_per_matrix(node) >= min_tokens(isa_, *format, node)) {
        take(node);
    }
}

bool MatmulDispatch::take(ggml_tensor & node) {
    const std::optional<WeightFormat> format = MatmulRunner::format_for(node);
    if (!runner_ || !format || !agrees_with_ggml(*node.src[0], *format)) {
        return false;
    }
    runner_->tag(node, *format);
    return true;
}

// A fork may lay a type out in its own way, and a ggml that was built apart may lack our hook. So the first weights in
// each format are multiplied both ways, by one token and by a batch.
bool MatmulDispatch::agrees_with_ggml(const ggml_tensor & weights, WeightFormat format) {
    if (const auto known = trials_.find(format); known != trials_.end()) {
        return known->second.agrees;
    }
    const auto agrees_for = [&](int64_t tokens) {
        const int64_t earlier_runs = runner_->runs();
        const std::vector<float> ours = multiply_first_rows(weights, format, tokens, runner_.get());
        trial_runs_ += runner_->runs() - earlier_runs;
        return runner_->runs() > earlier_runs && is_close(ours, multiply_first_rows(weights, format, tokens, nullptr));
    };
    return (trials_[format] = {weights.type, agrees_for(1) && agrees_for(12)}).agrees;
}

std::string MatmulDispatch::describe() const {
    std::set<std::string> taken;
    std::set<std::string> left;
    for (const auto & [format, trial] : trials_) {
        (trial.agrees ? taken : left).insert(ggml_type_name(trial.type));
    }
    const auto listed = [](const std::set<std::string> & types) {
        std::string text;
        for (const std::string & type : types) {
            text += (text.empty() ? "" : ", ") + type;
        }
        return text;
    };
    std::string text = taken.empty() ? "" : std::string("; ") + kernel_name() + " matmul for " + listed(taken);
    return left.empty() ? text : text + "; stock matmul for " + listed(left) + " (ours did not match this ggml)";
}

} // namespace ggml_paged
