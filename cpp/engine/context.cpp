#include "cpp/engine/context.h"

#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"
#include "cpp/common/ggml_types.h"
#include "cpp/common/threads.h"
#include "cpp/engine/errors.h"
#include "cpp/llama/drafts.h"
#include "cpp/llama/fingerprint.h"
#include "cpp/llama/memory/opaque_state.h"
#include "cpp/llama/options.h"
#include "cpp/llama/paged_context.h"
#include "cpp/llama/pool_size.h"

#include <array>
#include <utility>

namespace ggml_paged {
namespace {

constexpr int32_t max_kv_tokens = 1 << 24;
constexpr int32_t max_auto_kv_tokens = 1 << 20;
constexpr int32_t min_auto_kv_tokens = 4096; // llama.cpp does not shrink a context below this size either.
constexpr int32_t fallback_kv_tokens = 8192;
constexpr int32_t max_batch_tokens = 1 << 16;
constexpr int32_t max_auto_whole_text = 8192;

// The block tables of a context that has no full-attention pool. llama.cpp places the tokens itself, and the scheduler
// uses these blocks only to count the cells in use.
class StockTables : public BlockTables {
public:
    StockTables(llama_context * context, int32_t cells, int32_t block_size)
        : BlockTables(ceil_div(cells, block_size), block_size), memory_(llama_get_memory(context)) {}

    bool can_share() const override { return false; }

private:
    void drop_after(int32_t sequence, int32_t length) override {
        llama_memory_seq_rm(memory_, sequence, -1, -1);
        BlockTables::drop_after(sequence, length);
    }

    llama_memory_t memory_;
};

// ggml can convert more types than llama.cpp can keep a KV cache in.
ggml_type checked_kv_type(const char * name) {
    constexpr std::array<std::string_view, 10> storable = {"f32",  "f16",  "bf16", "f8_e4m3", "q8_0",
                                                           "q5_1", "q5_0", "q4_1", "q4_0",    "iq4_nl"};
    const ggml_type type = type_named(name, "kv_type");
    if (std::find(storable.begin(), storable.end(), name) == storable.end()) {
        fail(GGML_PAGED_UNSUPPORTED, "kv_type is '", name, "', in which llama.cpp keeps no cache: try f16 or q8_0");
    }
    return type;
}

int32_t batch_tokens_for(const ggml_paged_engine_params & params) {
    require_range(params.max_sequences, 1, static_cast<int64_t>(llama_max_parallel_sequences()), "max_sequences");
    if (params.batch_tokens != -1) {
        require_range(params.batch_tokens, 1, max_batch_tokens, "batch_tokens");
    }
    return params.batch_tokens > 0 ? params.batch_tokens : std::max(512, 2 * params.max_sequences);
}

// Returns the size of the pool: the caller's, or else one that fits the free memory. Without paging the default is a
// fixed small size, because stock commits the memory of its whole cache at the start.
int32_t kv_tokens_for(const Model & model, const ggml_paged_engine_params & params, std::string & warning) {
    if (params.kv_tokens != -1) {
        require_range(params.kv_tokens, 1, max_kv_tokens, "kv_tokens");
        return params.kv_tokens;
    }
    if (!params.paged || llama_model_is_recurrent(&model.get())) {
        return fallback_kv_tokens;
    }
    const int64_t fit = tokens_that_fit(model.get(), checked_kv_type(params.kv_type), batch_tokens_for(params));
    const int64_t usable = int64_t{params.max_sequences} * std::max(1, llama_model_n_ctx_train(&model.get()));
    if (fit < std::min<int64_t>(usable, min_auto_kv_tokens)) {
        warning = "memory is short: there is room for " + std::to_string(fit) +
                  " tokens of KV beside the weights, but the pool takes up to " + std::to_string(min_auto_kv_tokens) +
                  " as it fills. Free some memory, or set its size yourself";
    }
    const int64_t chosen =
        std::clamp<int64_t>(fit / cell_padding * cell_padding, min_auto_kv_tokens, max_auto_kv_tokens);
    return static_cast<int32_t>(std::min(chosen, std::max<int64_t>(usable, cell_padding)));
}

llama_context_ptr create_context(const Model & model, const ggml_paged_engine_params & params, int32_t kv_tokens) {
    if (params.exact && !params.paged) {
        fail(GGML_PAGED_UNSUPPORTED, "exact mode needs the paged path");
    }
    llama_context_params context_params = llama_context_default_params();
    context_params.n_seq_max = params.max_sequences;
    // llama.cpp needs the batch, and therefore the context, to fit one token of each sequence.
    context_params.n_ctx = round_up(std::max(kv_tokens, params.max_sequences), cell_padding);
    // Without causal attention a text cannot be chunked, so a batch has room for the longest.
    const int32_t whole_text =
        model.is_causal() ? 0 : std::min({llama_model_n_ctx_train(&model.get()), kv_tokens, max_auto_whole_text});
    context_params.n_batch = context_params.n_ubatch =
        std::max({batch_tokens_for(params), params.max_sequences, whole_text});
    if (model.pooling() == LLAMA_POOLING_TYPE_MEAN) {
        // llama.cpp aborts as it reserves the graph of this pooling, unless the sequences divide a whole batch.
        context_params.n_batch = round_up(static_cast<int32_t>(context_params.n_batch), params.max_sequences);
        context_params.n_ubatch = context_params.n_batch;
        context_params.n_ctx = std::max(context_params.n_ctx, context_params.n_batch);
    }
    context_params.n_threads = context_params.n_threads_batch = resolve_threads(params.threads);
    context_params.type_k = context_params.type_v = checked_kv_type(params.kv_type);
    if (!params.paged) {
        context_params.kv_unified = params.kv_unified;
        context_params.flash_attn_type =
            params.flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }

    const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
    llama_context_ptr context(init_context(
        model.get(), context_params,
        {params.paged, params.exact, params.on_demand || default_options().on_demand, params.block_size, kv_tokens}));
    if (!context) {
        fail(GGML_PAGED_UNSUPPORTED, "cannot make a context of ", kv_tokens, " tokens: ", errors.cause());
    }
    if (llama_get_memory(context.get()) == nullptr && llama_model_is_diffusion(&model.get())) {
        fail(GGML_PAGED_BAD_MODEL, "this model keeps no cache, so it cannot generate token by token");
    }
    return context;
}

// Retries with a smaller pool if an automatically sized context cannot be created, or takes all of the host's memory.
// The automatic size counts only the KV cache, and some architectures need much more memory besides.
llama_context_ptr create_or_shrink_context(const Model & model, const ggml_paged_engine_params & params,
                                           int32_t & kv_tokens) {
    for (; params.kv_tokens == -1 && kv_tokens > fallback_kv_tokens;
         kv_tokens = std::max(kv_tokens / 4, fallback_kv_tokens)) {
        if (llama_context_ptr context;
            guard([&] { context = create_context(model, params, kv_tokens); }) == GGML_PAGED_OK &&
            room_for_swap({context.get()}) > 0) {
            return context;
        }
    }
    return create_context(model, params, kv_tokens);
}

// Recurrent state is not part of the pool, so it can exhaust the memory even if the pool fits.
void warn_if_no_memory_is_left(llama_context & context, const ggml_paged_engine_params & params,
                               std::string & warning) {
    if (params.paged && params.kv_tokens == -1 && warning.empty() && room_for_swap({&context}) == 0) {
        warning = "memory is short: the weights and the state of " + std::to_string(params.max_sequences) +
                  " sequences take all of it. Free some memory, or run fewer sequences";
    }
}

} // namespace

int32_t measure_kv_tokens(const Model & model, const ggml_paged_engine_params & params, std::string & warning) {
    int32_t kv_tokens = kv_tokens_for(model, params, warning);
    const llama_context_ptr context = create_or_shrink_context(model, params, kv_tokens);
    if (llama_get_memory(context.get()) == nullptr) {
        fail(GGML_PAGED_BAD_MODEL, "this model keeps no cache, so it has no pool");
    }
    warn_if_no_memory_is_left(*context, params, warning);
    return kv_tokens;
}

Context::Context(const Model & model, const ggml_paged_engine_params & params)
    : batch_tokens_(batch_tokens_for(params)), kv_tokens_(kv_tokens_for(model, params, size_warning_)),
      context_(create_or_shrink_context(model, params, kv_tokens_)),
      batch_(llama_batch_ext_init(context_.get()), llama_batch_ext_free), sequence_adapters_(params.max_sequences) {
    const PagedContext * paged = PagedContext::of(*context_);
    const char * why_not_indexed = ggml_paged::why_not_indexed(*context_);
    if (paged != nullptr && paged->tables()) {
        tables_ = paged->tables();
    } else {
        const auto cells = static_cast<int32_t>(llama_n_ctx(context_.get()));
        const bool is_split = sequence_tokens() < cells;
        const auto stock_tables = std::make_shared<StockTables>(context_.get(), is_split ? cells : kv_tokens_,
                                                                why_not_indexed == nullptr ? params.block_size : 1);
        stock_tables_ = stock_tables.get();
        tables_ = stock_tables;
    }
    warn_if_no_memory_is_left(*context_, params, size_warning_);
    require_at_least(params.snapshot_bytes, -1, "snapshot_bytes");
    shares_prefixes_ = params.prefix_cache && why_not_indexed == nullptr;
    if (!shares_prefixes_ && (params.swap_bytes != 0 || params.store_path != nullptr)) {
        fail(GGML_PAGED_UNSUPPORTED, "swapping and the store need the prefix cache, which is off",
             why_not_indexed != nullptr ? std::string(", because ") + why_not_indexed : "");
    }
    set_up_swap(params);
    if (why_not_indexed == nullptr) {
        set_up_snapshots(params);
    }
    takes_drafts_ = stock_tables_ == nullptr && why_no_drafts(*context_) == nullptr; // StockTables cannot cut back.
    description_ = paged != nullptr ? paged->describe() : "nothing is paged: the paged path is off";
}

// Whole sequences take the place of cached blocks, so without swap space they get as much memory as the cache has.
void Context::set_up_snapshots(const ggml_paged_engine_params & params) {
    const std::vector contexts = {context_.get()};
    const int64_t room = room_for_swap(contexts) / 2;
    const auto budget_for = [&](const auto & state) {
        const int64_t one_sequence = 3 * state.max_size();
        const int64_t automatic = std::clamp(room, one_sequence, one_sequence * params.max_sequences);
        return !state.is_required() ? 0 : params.snapshot_bytes >= 0 ? params.snapshot_bytes : automatic;
    };
    if (why_opaque(contexts) != nullptr) {
        keep_whole_sequences(tables_->prefixes(), contexts,
                             params.swap_bytes > 0 ? params.swap_bytes : std::min(room, memory_bytes(*context_)),
                             budget_for(OpaqueState(contexts, OpaqueState::Part::state)));
    } else if (auto state = std::make_unique<LlamaState>(contexts); state->is_required()) {
        const int64_t budget = budget_for(*state);
        tables_->prefixes().set_snapshots(std::move(state), budget);
    }
}

void Context::set_up_swap(const ggml_paged_engine_params & params) {
    if (params.swap_bytes == 0 && params.store_path == nullptr) {
        return;
    }
    require_at_least(params.swap_bytes, 0, "swap_bytes");
    const KvBlocks * content = PagedContext::of(*context_)->content(); // Only a paged context can swap.
    ggml_paged_swap_params swap = (content != nullptr ? *content : KvBlocks::none()).swap_params();
    swap.host_bytes = params.swap_bytes;
    swap.store_path = params.store_path;
    swap.store_bytes = params.store_bytes;
    swap.always = params.swap_always;
    const std::string model_id = params.store_path != nullptr ? bind_to_store(params.store_path, params.model_path,
                                                                              params.kv_type, "", *context_)
                                                              : "";
    swap.model_id = model_id.c_str();
    tables_->prefixes().set_swap(swap);
}

bool Context::runs_on_one_gpu() const {
    const PagedContext * paged = PagedContext::of(*context_);
    return paged != nullptr && paged->runs_on_one_gpu();
}

void Context::set_for_context(const Adapter & adapter) {
    llama_adapter_lora * weights = adapter.lora != nullptr ? adapter.lora->weights.get() : nullptr;
    float scale = adapter.scale;
    if (llama_set_adapters_lora(context_.get(), &weights, weights != nullptr ? 1 : 0, &scale) != 0) {
        fail(GGML_PAGED_INTERNAL, "llama.cpp refused the adapter");
    }
}

bool Context::try_set_adapter(int32_t sequence, const Adapter & adapter) {
    SequenceAdapter & present = sequence_adapters_.at(sequence);
    if (present.adapter.key() == adapter.key()) {
        return present.is_per_sequence;
    }
    std::vector<ScaledAdapter> adapters;
    if (adapter.lora != nullptr) {
        adapters.push_back({adapter.lora->weights.get(), adapter.scale});
        // llama.cpp enlarges its graph for a new adapter's nodes only when the adapter is set for the whole context.
        if (reserved_for_.insert(adapter.lora).second) {
            set_for_context(adapter);
        }
    }
    present = {adapter, try_set_sequence_adapters(*context_, sequence, std::move(adapters))};
    return present.is_per_sequence;
}

void Context::start_batch(const Adapter & adapter, bool embeds) {
    set_for_context(adapter);
    llama_set_embeddings(context_.get(), embeds_ = embeds);
    llama_batch_ext_clear(batch_.get());
    rows_ = 0;
}

void Context::add(const ggml_paged_chunk & chunk, const Prefix & prefix, int32_t outputs) {
    for (int32_t i = prefix.input_tokens_at(chunk.position); i < chunk.length; ++i, ++rows_) {
        const llama_pos position = prefix.position_after(chunk.position + i);
        const bool output = i >= chunk.length - outputs;
        if (llama_batch_ext_add_token(batch_.get(), chunk.sequence, chunk.tokens[i]) != rows_ ||
            !llama_batch_ext_set_pos(batch_.get(), rows_, &position) ||
            !llama_batch_ext_set_output_logits(batch_.get(), rows_, output)) {
            fail(GGML_PAGED_INTERNAL, "llama.cpp refused token ", chunk.tokens[i], " as row ", rows_, " of a batch");
        }
    }
    if (stock_tables_ != nullptr) {
        // The tables have not yet counted any tokens that came from a snapshot.
        const int32_t uncounted = chunk.position + chunk.length - stock_tables_->length(chunk.sequence);
        stock_tables_->append(chunk.sequence, uncounted, nullptr, nullptr);
    }
}

void Context::compute() {
    if (rows_ == 0) {
        return;
    }
    const LlamaErrors errors;
    const int32_t result = llama_process(context_.get(), LLAMA_PROCESS_TYPE_DECODE, batch_.get());
    if (result != 0) {
        fail(GGML_PAGED_INTERNAL, "llama.cpp could not compute a batch of ", rows_,
             " tokens: ", result == 1 ? "its cache is full" : errors.cause());
    }
    llama_synchronize(context_.get()); // The caller may copy KV blocks next.
}

const float * Context::output(int32_t row, int32_t sequence) const {
    const bool is_pooled = llama_pooling_type(context_.get()) != LLAMA_POOLING_TYPE_NONE;
    const float * values = !embeds_    ? llama_get_logits_ith(context_.get(), row)
                           : is_pooled ? llama_get_embeddings_seq(context_.get(), sequence)
                                       : llama_get_embeddings_ith(context_.get(), row);
    if (values == nullptr) {
        fail(GGML_PAGED_BAD_MODEL,
             embeds_ ? "this model gives no embeddings" : "this model gives no logits, so it cannot generate");
    }
    return values;
}

int32_t Context::output_size() const {
    const llama_model * model = llama_get_model(context_.get());
    return embeds_ ? llama_model_n_embd_out(model) : llama_vocab_n_tokens(llama_model_get_vocab(model));
}

// The paged op never reads another sequence's cells, so it needs no clearing. Stock attention may read them with a
// weight of zero, and zero times NaN is still NaN.
void Context::erase_overflow() {
    const PagedContext * paged = PagedContext::of(*context_);
    if (paged == nullptr || !paged->has_pools() || paged->may_use_stock_attention()) {
        llama_memory_clear(llama_get_memory(context_.get()), true);
    }
}

const char * Context::take_warning() {
    if (!std::exchange(has_warned_, true) && !size_warning_.empty()) {
        return size_warning_.c_str();
    }
    return tables_->prefixes().warnings().take();
}

void Context::trim(bool evict) {
    tables_->prefixes().evict_until_free(evict ? tables_->pool().blocks() : 0);
    if (const PagedContext * paged = PagedContext::of(*context_)) {
        paged->release_free_memory();
    }
}

void Context::on_idle() {
    if (const PagedContext * paged = PagedContext::of(*context_); paged != nullptr && paged->on_demand_bytes()) {
        paged->release_free_memory();
    }
}

void Context::check() const {
    const PagedContext * paged = PagedContext::of(*context_);
    if (paged != nullptr && paged->has_pools()) {
        paged->check();
    }
    if (stock_tables_ != nullptr) {
        stock_tables_->check();
    }
}

void Context::describe(ggml_paged_engine_info & info) const {
    if (const PagedContext * paged = PagedContext::of(*context_)) {
        const ggml_paged_llama_stats stats = paged->stats();
        info.paged_layers = stats.paged_layers;
        info.stock_layers = stats.stock_layers;
        info.op_runs = stats.op_runs;
    }
    info.shares_prefixes = shares_prefixes_;
    info.planning_seconds = tables_->planning_seconds;
    info.kv_bytes = memory_bytes(*context_);
    info.description = description_.c_str();
}

} // namespace ggml_paged
