// Exact mode's part of a store's key. The texts here are a file format: change one, and existing stores no longer hit.
#pragma once

#include "cpp/cache/swap/store.h"
#include "cpp/matmul/dispatch.h"
#include "cpp/matmul/strategy.h"

#include <optional>
#include <set>
#include <tuple>

struct llama_context;

namespace ggml_paged {

// Each type of weights and op in a model, with its strategy, or with none if MatmulDispatch has taken it.
using ExactMatmuls = std::set<std::tuple<ggml_type, ggml_op, std::optional<MatmulStrategy>>>;

// These are in the order of MatmulStrategy.
constexpr const char * strategy_keys[] = {"as it is", "on our kernel", "in fours", "by rows", "by the reference"};

// `attention_kernel` and `matmul_isa` are names that GGML_PAGED_KERNEL and GGML_PAGED_MATMUL take.
inline std::string exact_store_key(const std::string & attention_kernel, const ExactMatmuls & matmuls,
                                   const std::string & matmul_isa, const std::string & ggml_build) {
    std::set<std::string> entries;
    for (const auto & [type, op, strategy] : matmuls) {
        entries.insert(ggml_type_name(type) + std::string(op == GGML_OP_MUL_MAT_ID ? " experts " : " ") +
                       (strategy ? strategy_keys[static_cast<int>(*strategy)] : "on the " + matmul_isa + " matmul"));
    }
    return ", exact: " + attention_kernel + ", " + join(entries, ", ") + ", " + ggml_build;
}

// Names cannot show that another compiler, math library or fork changes the last bits. So these two compute a block, in
// a context that is in exact mode and holds no KV. They leave it empty and without adapters, and throw on failure.

// Returns a digest of the KV and the logits of fixed tokens.
std::string digest_of_arithmetic(llama_context & context);

// True if computing the block's tokens gives the stored KV, bit for bit.
bool reproduces(llama_context & context, const FirstBlock & block);

} // namespace ggml_paged
