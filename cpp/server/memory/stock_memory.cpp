#include "cpp/server/memory/stock_memory.h"

#include "cpp/common/error.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/memory/resume.h"
#include "cpp/llama/paged_context.h"

#include <llama-impl.h>
#include <llama.h>

#include <algorithm>

namespace ggml_paged {

StockMemory::StockMemory(Slots & slots, const ServerSetup & setup, int32_t block_size, const char * reason)
    : SlotMemory(slots, setup, block_size), model_(*llama_get_model(slots.contexts()[0])),
      reads_checkpoints_(!setup.swa_full || llama_model_is_hybrid(&model_)), counts_(slots.count()) {
    if (!setup.options.store.empty()) {
        fail(GGML_PAGED_UNSUPPORTED, "--kv-store needs the prefix index, which is off, because ", reason);
    }
    LLAMA_LOG_WARN("ggml-paged: prompts are reused as in stock, and not through the prefix index, because %s\n",
                   reason);
    // This class counts blocks by itself, and so would not see a pool shrink.
    for (const llama_context * context : slots.contexts()) {
        if (const PagedContext * paged = PagedContext::of(*context); paged != nullptr && paged->tables()) {
            paged->pools()[0]->commit_whole_pool();
        }
    }
}

void StockMemory::set_count(int32_t slot, Count count) {
    counted_blocks_ += count.blocks - counts_[slot].blocks;
    counts_[slot] = count;
}

void StockMemory::release(int32_t slot) {
    for (llama_context * context : slots_.contexts()) {
        llama_memory_seq_rm(llama_get_memory(context), slot, -1, -1);
    }
    set_count(slot, {});
}

void StockMemory::save_to_prompt_cache(int32_t slot) {
    if (uses_prompt_cache(slot) && counts_[slot].computed > 0 && is_reusable(slot)) {
        slots_.save_to_prompt_cache(slot);
    }
}

void StockMemory::evict_slot(int32_t slot) {
    save_to_prompt_cache(slot);
    clear(slot);
}

// A running request counts all its prompt's blocks from the start, because the server computes an image whole.
void StockMemory::sync(int32_t slot) {
    const SlotState & state = states_[slot];
    const Slots::Status status = slots_.status(slot);
    if (state.request == nullptr && status.phase > Slots::Phase::started) {
        // The task calls llama_decode by itself, so only the KV cache knows its length.
        const llama_pos last = llama_memory_seq_pos_max(llama_get_memory(slots_.contexts()[0]), slot);
        set_count(slot, {blocks_of(last + 1), 0});
    } else if (status.kv_tokens == 0 && status.phase == Slots::Phase::idle) {
        // seq_rm scans every cell, so it is skipped for a slot that is already empty.
        if (counts_[slot].blocks > 0 || state.is_from_file) {
            clear(slot);
        }
    } else if (state.swapped.empty()) {
        set_count(slot, {blocks_of(status.kv_tokens), status.kv_tokens});
    }
    if (state.request != nullptr && state.request->is_running()) {
        if (status.phase != Slots::Phase::decode) {
            set_count(slot, {blocks_to_start(*state.request), status.kv_tokens});
        }
        if (status.phase != Slots::Phase::started) {
            state.request->computed = status.kv_tokens;
        }
    }
}

void StockMemory::on_end(int32_t slot) {
    if (!states_[slot].swapped.empty()) {
        clear(slot);
    }
}

// Shared cells count against the pool once for each slot, so the shift needs no more blocks.
bool StockMemory::prepare_shift(int32_t slot) {
    states_[slot].origin = SlotState::Origin::altered;
    return false;
}

void StockMemory::on_shift(int32_t slot) {
    const llama_pos first = llama_memory_seq_pos_min(llama_get_memory(slots_.contexts()[0]), slot);
    if (!can_resume(model_, first, slots_.status(slot).kv_tokens)) {
        fail(GGML_PAGED_UNSUPPORTED, "the context shift brings back keys that the sliding window has lost, and without "
                                     "the prefix index they cannot be recomputed: raise -c, or lower n_keep");
    }
}

int64_t StockMemory::blocks_for(const Request & request, int32_t tokens) const {
    return std::max<int64_t>(0, blocks_of(request.computed + tokens) - counts_[request.sequence].blocks);
}

int64_t StockMemory::blocks_to_start(const Request & request) const {
    return blocks_of(std::max(request.length(), slots_.status(request.sequence).kv_tokens));
}

// Returns how many tokens of the request's prompt its slot has computed.
int32_t StockMemory::common_tokens(const Request & request) const {
    const int32_t slot = request.sequence;
    return states_[slot].scope.shares
               ? std::min({slots_.reusable_prefix(slot), counts_[slot].computed, request.length() - 1})
               : 0;
}

// `start.tokens` is an estimate, because llama-server decides what it reuses only when it starts on the prompt.
Start StockMemory::find_start(const Request & request) const {
    Start start;
    start.blocks = blocks_to_start(request) - counts_[request.sequence].blocks;
    start.tokens = slots_.status(request.sequence).phase == Slots::Phase::started ? common_tokens(request) : 0;
    return start;
}

void StockMemory::start(Request & request, const Start & start) {
    const int32_t slot = request.sequence;
    swap_in(slot);
    const Slots::Status status = slots_.status(slot);
    set_count(slot, {blocks_to_start(request), status.kv_tokens});
    request.computed = status.phase == Slots::Phase::started ? start.tokens : status.kv_tokens;
}

void StockMemory::stop(Request & request) {
    const int32_t slot = request.sequence;
    if (slots_.status(slot).phase == Slots::Phase::started) {
        evict_slot(slot);
    } else {
        swap_out(slot);
    }
}

// Replaces the slot's KV if the prompt cache has a longer prefix. The server cuts the KV back to the prompt before it
// computes anything.
void StockMemory::on_prompt(int32_t slot) {
    const Request & request = *states_[slot].request;
    const int32_t own = common_tokens(request);
    if (2 * (own > 0 ? resumable_length(slot, own) : 0) < counts_[slot].computed) {
        save_to_prompt_cache(slot);
    }
    const CachedPrompt cached = uses_prompt_cache(slot) ? best_cached_prompt(slot) : CachedPrompt();
    if (std::min(cached.common_tokens, request.length() - 1) > own && try_evict_for(slot, cached.tokens)) {
        slots_.load_from_prompt_cache(slot);
        states_[slot].origin = SlotState::Origin::computed;
    }
    drop_incomplete_state(request);
    counts_[slot].computed = 0;
}

// llama-server ignores a prompt-cache entry if under a quarter of its tokens match, so this function does too.
CachedPrompt StockMemory::best_cached_prompt(int32_t slot) const {
    CachedPrompt best;
    for (const CachedPrompt & entry : slots_.cached_prompts(slot)) {
        if (entry.common_tokens > best.common_tokens && 4 * entry.common_tokens >= entry.tokens) {
            best = entry;
        }
    }
    return best;
}

// Returns the slot's longest prefix, of at most `tokens`, from which every layer can resume. A sliding window or a
// recurrent state may have moved past that point, and then only a checkpoint helps.
int32_t StockMemory::resumable_length(int32_t slot, int32_t tokens) const {
    const llama_pos first = llama_memory_seq_pos_min(llama_get_memory(slots_.contexts()[0]), slot);
    if (can_resume(model_, first, slots_.position_after(slot, tokens))) {
        return tokens;
    }
    int64_t length = 0;
    for (const Slots::Checkpoint & checkpoint : slots_.checkpoints(slot)) {
        length = can_resume_from(checkpoint, slot, tokens) ? std::max(length, checkpoint.tokens) : length;
    }
    return static_cast<int32_t>(std::min<int64_t>(length, tokens));
}

// The server resumes at `next`, which for a sliding window is the checkpoint's last token. Under --swa-full it trusts
// the cells and reads no checkpoint, unless the model has recurrent layers.
bool StockMemory::can_resume_from(const Slots::Checkpoint & checkpoint, int32_t slot, int32_t tokens) const {
    const llama_pos next = std::max(checkpoint.min_position + 1, checkpoint.max_position);
    return reads_checkpoints_ && next <= slots_.position_after(slot, tokens) &&
           can_resume(model_, checkpoint.min_position, next);
}

// A saved sequence holds only the last window of a sliding-window layer, whether it comes from swap, the prompt cache,
// a checkpoint or a file. llama-server may assume that earlier keys are there too, and would then compute with keys
// missing.
void StockMemory::drop_incomplete_state(const Request & request) {
    const int32_t slot = request.sequence;
    const int32_t tokens = std::min(slots_.reusable_prefix(slot), request.length() - 1);
    if (tokens == 0) {
        return;
    }
    slots_.drop_checkpoints(slot, [&](const Slots::Checkpoint & each) { return !can_resume_from(each, slot, tokens); });
    if (resumable_length(slot, tokens) == 0) {
        const Count count = counts_[slot];
        clear(slot);
        set_count(slot, count);
    }
}

bool StockMemory::try_evict_for(int32_t slot, int32_t tokens) {
    const auto fits = [&] { return blocks_of(tokens) - counts_[slot].blocks <= available_blocks(); };
    while (!fits() && evict_kept_request()) {
    }
    return fits();
}

void StockMemory::add_stats(ServerStats & stats) const {
    SlotMemory::add_stats(stats);
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        const SlotState & state = states_[slot];
        const bool runs = state.request != nullptr ? state.request->is_running() : state.task >= 0;
        stats.used_blocks += runs ? counts_[slot].blocks : 0;
    }
    stats.free_blocks = std::max<int64_t>(0, available_blocks());
}

} // namespace ggml_paged
