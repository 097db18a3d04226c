#include "cpp/llama/engine/context.h"

#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"
#include "cpp/common/ggml_types.h"
#include "cpp/common/threads.h"
#include "cpp/llama/engine/errors.h"
#include "cpp/llama/paged_context.h"
#include "cpp/llama/switch.h"

#include <array>

namespace ggml_paged {
namespace {

constexpr int32_t max_kv_tokens = 1 << 24;
constexpr int32_t max_batch_tokens = 1 << 16;

// Stands in for the pool where llama.cpp places the cells itself: blocks of one token, of which only the count matters.
class Ledger : public BlockTables {
public:
    Ledger(llama_context * context, int32_t cells) : BlockTables(cells, 1), memory_(llama_get_memory(context)) {}

    void release(int32_t sequence) override {
        llama_memory_seq_rm(memory_, sequence, -1, -1);
        BlockTables::release(sequence);
    }

private:
    llama_memory_t memory_;
};

// ggml can convert more types than llama.cpp can store rows in.
ggml_type checked_kv_type(const char * name) {
    constexpr std::array storable = {GGML_TYPE_F32,  GGML_TYPE_F16,  GGML_TYPE_BF16, GGML_TYPE_Q8_0,  GGML_TYPE_Q5_1,
                                     GGML_TYPE_Q5_0, GGML_TYPE_Q4_1, GGML_TYPE_Q4_0, GGML_TYPE_IQ4_NL};
    const ggml_type type = type_named(name, "kv_type");
    if (std::find(storable.begin(), storable.end(), type) == storable.end()) {
        fail(GGML_PAGED_UNSUPPORTED, "kv_type is '", name, "', in which llama.cpp keeps no cache: try f16 or q8_0");
    }
    return type;
}

llama_context_ptr open(const Model & model, const ggml_paged_engine_params & params) {
    require_range(params.kv_tokens, 1, max_kv_tokens, "kv_tokens");
    require_range(params.max_sequences, 1, static_cast<int64_t>(llama_max_parallel_sequences()), "max_sequences");
    require_range(params.batch_tokens, 1, max_batch_tokens, "batch_tokens");
    check_block_size(params.block_size);

    llama_context_params wanted = llama_context_default_params();
    wanted.n_seq_max = params.max_sequences;
    // llama.cpp needs a batch, and so a context, with room for one token of each sequence.
    wanted.n_ctx = round_up(params.kv_tokens, 256);
    wanted.n_batch = wanted.n_ubatch = std::max(params.batch_tokens, params.max_sequences);
    wanted.n_threads = wanted.n_threads_batch = resolve_threads(params.threads);
    wanted.type_k = wanted.type_v = checked_kv_type(params.kv_type);
    if (!params.paged) {
        wanted.kv_unified = params.kv_unified;
        wanted.flash_attn_type =
            params.flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }

    const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
    llama_context_ptr context(init_context(
        model.get(), wanted, {params.paged, params.block_size, ceil_div(params.kv_tokens, params.block_size)}));
    if (!context) {
        fail(GGML_PAGED_UNSUPPORTED, "cannot make a context of ", params.kv_tokens, " tokens: ", errors.cause());
    }
    if (llama_get_memory(context.get()) == nullptr) {
        fail(GGML_PAGED_BAD_MODEL, "this model keeps no cache, so it cannot generate token by token");
    }
    return context;
}

} // namespace

Context::Context(const Model & model, const ggml_paged_engine_params & params)
    : context_(open(model, params)), batch_(llama_batch_ext_init(context_.get()), llama_batch_ext_free) {
    const PagedContext * paged = PagedContext::of(*context_);
    description_ = paged != nullptr ? paged->describe() : "nothing is paged: the paged path is off";
    if (paged != nullptr && paged->tables()) {
        tables_ = paged->tables();
        return;
    }
    const auto cells = static_cast<int32_t>(llama_n_ctx(context_.get()));
    const bool is_split = sequence_tokens() < cells;
    const auto ledger = std::make_shared<Ledger>(context_.get(), is_split ? cells : params.kv_tokens);
    ledger_ = ledger.get();
    tables_ = ledger;
}

void Context::start_batch() {
    llama_batch_ext_clear(batch_.get());
    rows_ = 0;
}

int32_t Context::add(const ggml_paged_chunk & chunk, bool all_logits) {
    const int32_t first_row = rows_;
    for (int32_t i = 0; i < chunk.length; ++i, ++rows_) {
        const llama_pos position = chunk.position + i;
        const bool output = all_logits || (chunk.samples && i + 1 == chunk.length);
        if (llama_batch_ext_add_token(batch_.get(), chunk.sequence, chunk.tokens[i]) != rows_ ||
            !llama_batch_ext_set_pos(batch_.get(), rows_, &position) ||
            !llama_batch_ext_set_output_logits(batch_.get(), rows_, output)) {
            fail(GGML_PAGED_INTERNAL, "llama.cpp refused token ", chunk.tokens[i], " as row ", rows_, " of a batch");
        }
    }
    if (ledger_ != nullptr) {
        ledger_->append(chunk.sequence, chunk.length, nullptr, nullptr);
    }
    return first_row;
}

void Context::compute() {
    const LlamaErrors errors;
    const int32_t result = llama_process(context_.get(), LLAMA_PROCESS_TYPE_DECODE, batch_.get());
    if (result != 0) {
        fail(GGML_PAGED_INTERNAL, "llama.cpp could not compute a batch of ", rows_,
             " tokens: ", result == 1 ? "its cache is full" : errors.cause());
    }
}

void Context::describe(ggml_paged_engine_info & info) const {
    if (const PagedContext * paged = PagedContext::of(*context_)) {
        const ggml_paged_llama_stats stats = paged->stats();
        info.paged_layers = stats.paged_layers;
        info.stock_layers = stats.stock_layers;
        info.op_runs = stats.op_runs;
    }
    info.kv_bytes = memory_bytes(*context_);
    info.description = description_.c_str();
}

} // namespace ggml_paged
