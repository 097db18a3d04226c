#include "cpp/matmul/dispatch.h"

#include "cpp/common/error.h"
#include "cpp/matmul/trial.h"

#include <cstdlib>
#include <set>

namespace ggml_paged {
namespace {

// Returns the name and the table of the kernels to use. The table of "stock" is empty.
std::pair<const char *, WeightFormats> chosen_kernels() {
    const char * variable = std::getenv("GGML_PAGED_MATMUL");
    const std::string wanted = variable != nullptr ? variable : "";
    std::string choices;
    for (const auto & [isa, formats] : weight_formats_builds()) {
        if (wanted.empty() || wanted == name_of(isa)) {
            return {name_of(isa), *formats};
        }
        choices += std::string(name_of(isa)) + ", ";
    }
    if (!wanted.empty() && wanted != "stock") {
        fail(GGML_PAGED_INVALID_ARGUMENT, "GGML_PAGED_MATMUL is '", wanted, "' but this CPU runs only: ", choices,
             "stock");
    }
    return {"stock", {}};
}

} // namespace

MatmulDispatch::MatmulDispatch() : kernels_(chosen_kernels()), runner_(kernels_.second) {}

void MatmulDispatch::take_if_faster(ggml_tensor & node) {
    const WeightFormat * format = runner_.format_for(node);
    if (format != nullptr && MatmulRunner::tokens_per_matrix(node) >= format->min_batch &&
        (node.op != GGML_OP_MUL_MAT_ID || node.ne[2] >= format->min_routed_batch)) {
        take(node);
    }
}

bool MatmulDispatch::take(ggml_tensor & node) {
    const WeightFormat * format = runner_.format_for(node);
    if (format == nullptr || !agrees_with_ggml(*node.src[0], *format)) {
        return false;
    }
    runner_.tag(node, *format);
    return true;
}

// A fork may lay a type out in its own way, and a ggml that was built separately may lack our hook. So a few rows of
// the first weights in each format are multiplied both by us and by ggml, once by one token and once by a batch.
bool MatmulDispatch::agrees_with_ggml(const ggml_tensor & weights, const WeightFormat & format) {
    if (const auto known = agrees_.find(&format); known != agrees_.end()) {
        return known->second;
    }
    ggml_tensor first_rows = weights;
    first_rows.ne[1] = min_weight_rows;
    const auto agrees_for = [&](int64_t tokens) {
        std::vector<float> x(tokens * weights.ne[0]);
        for (size_t i = 0; i < x.size(); ++i) {
            x[i] = static_cast<float>(i * i % 251) / 125 - 1;
        }
        const auto multiply = [&](const auto & tag) {
            return trial_matmul(GGML_OP_MUL_MAT, first_rows, x.data(), tokens, 1, tag);
        };
        const int64_t earlier_runs = runner_.runs();
        const std::vector<float> ours = multiply([&](ggml_tensor & node) { runner_.tag(node, format); });
        trial_runs_ += runner_.runs() - earlier_runs;
        const std::vector<float> theirs = multiply([](ggml_tensor &) {});
        // The tolerance allows for a ggml that rounds activations differently. A misread layout is off by about 100%.
        return runner_.runs() > earlier_runs && relative_difference(ours.data(), theirs.data(), ours.size()) <= 0.02;
    };
    return agrees_[&format] = agrees_for(1) && agrees_for(12);
}

std::string MatmulDispatch::describe() const {
    std::set<std::string> taken;
    std::set<std::string> left;
    for (const auto & [format, agrees] : agrees_) {
        (agrees ? taken : left).insert(ggml_type_name(format->type));
    }
    std::string text = taken.empty() ? "" : std::string("; ") + kernel_name() + " matmul for " + join(taken, ", ");
    return left.empty() ? text : text + "; stock matmul for " + join(left, ", ") + " (ours did not match this ggml)";
}

} // namespace ggml_paged
