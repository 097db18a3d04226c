#include "cpp/llama/exact/store_key.h"

#include "cpp/common/error.h"
#include "cpp/common/hash.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/paged_context.h"
#include "cpp/versions/decode.h"

#include <llama-context.h>

#include <algorithm>

namespace ggml_paged {
namespace {

// The digest cannot see a change to attention over more keys than one block has, or to the adapters' matmuls. Raise
// this number whenever the order of additions changes there, and stop bind_to_store from adopting files with no digest.
constexpr uint64_t arithmetic_revision = 1;

int32_t vocabulary_size_of(const llama_context & context) {
    return llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(&context)));
}

// Decodes tokens into sequence 0. The destructor removes them again, and restores the count of the op's runs.
class Trial {
public:
    Trial(llama_context & context, std::vector<int32_t> tokens)
        : context_(context), paged_(*context.get_cparams().paged), op_runs_(*paged_.op_counter()) {
        llama_set_adapters_lora(&context, nullptr, 0, nullptr);
        for (size_t first = 0; first < tokens.size(); first += context.n_batch()) {
            const auto count = static_cast<int32_t>(std::min<size_t>(tokens.size() - first, context.n_batch()));
            if (by_version::decode(context, &tokens[first], count) != 0) {
                fail(GGML_PAGED_UNSUPPORTED,
                     "exact mode cannot open a store, because the model failed on a trial prompt");
            }
        }
        context.synchronize();
    }

    Trial(const Trial &) = delete;
    Trial & operator=(const Trial &) = delete;

    ~Trial() {
        llama_memory_seq_rm(context_.get_memory(), 0, -1, -1);
        *paged_.op_counter() = op_runs_;
    }

    static std::string block_in(const CellTables & tables) {
        std::string content(tables.content().block_bytes(), '\0');
        const auto first_cell = static_cast<int32_t>(tables.cells_of(0, 0, 1).at(0));
        tables.content().read(first_cell / tables.pool().block_size(), content.data());
        return content;
    }

private:
    llama_context & context_;
    PagedContext & paged_;
    int64_t op_runs_;
};

} // namespace

std::string digest_of_arithmetic(llama_context & context) {
    const std::vector<std::shared_ptr<CellTables>> & pools = PagedContext::of(context)->pools();
    const int32_t vocabulary_size = vocabulary_size_of(context);
    std::vector<int32_t> tokens(pools[0]->pool().block_size());
    for (size_t i = 0; i < tokens.size(); ++i) {
        tokens[i] = static_cast<int32_t>((i + 1) * 7919 % vocabulary_size);
    }
    const Trial trial(context, std::move(tokens));
    uint64_t digest = arithmetic_revision;
    for (const std::shared_ptr<CellTables> & pool : pools) {
        const std::string block = Trial::block_in(*pool);
        digest = hash_bytes(digest, block.data(), block.size());
    }
    if (const float * logits = llama_get_logits_ith(&context, -1)) {
        digest = hash_bytes(digest, logits, sizeof(float) * vocabulary_size);
    }
    return std::to_string(digest);
}

bool reproduces(llama_context & context, const FirstBlock & block) {
    const CellTables & tables = *PagedContext::of(context)->pools()[0];
    const auto is_token = [&](int32_t token) { return token >= 0 && token < vocabulary_size_of(context); };
    if (static_cast<int32_t>(block.tokens.size()) != tables.pool().block_size() ||
        !std::all_of(block.tokens.begin(), block.tokens.end(), is_token)) {
        return false;
    }
    const Trial trial(context, block.tokens);
    return Trial::block_in(tables) == block.content;
}

} // namespace ggml_paged
