#include "cpp/server/counted_memory.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"

#include <llama.h>

#include <algorithm>

namespace ggml_paged {
namespace {

// Slots compete only in a unified KV cache. In any other memory each has its room.
int32_t blocks_in(const Slots & slots, int32_t block_size) {
    int64_t blocks = INT32_MAX;
    for (llama_context * context : slots.contexts()) {
        const bool is_unified = llama_get_memory(context) != nullptr &&
                                llama_n_ctx_seq(context) == llama_n_ctx(context) &&
                                !llama_model_is_recurrent(llama_get_model(context));
        const auto one_slots = ceil_div<int64_t>(llama_n_ctx_seq(context), block_size);
        blocks = std::min(blocks, one_slots * (is_unified ? 1 : slots.count()));
    }
    return static_cast<int32_t>(blocks);
}

} // namespace

CountedMemory::CountedMemory(Slots & slots, const ServerSetup & setup, int32_t block_size)
    : SlotMemory(slots, setup, blocks_in(slots, block_size), block_size), counts_(slots.count()) {
    if (!setup.options.store.empty()) {
        fail(GGML_PAGED_UNSUPPORTED, "--kv-store needs a model with one plain KV cache, and no draft model, projector, "
                                     "embeddings, activated adapter or --cache-reuse");
    }
}

void CountedMemory::set_count(int32_t slot, Count count) {
    counted_blocks_ += count.blocks - counts_[slot].blocks;
    counts_[slot] = count;
}

void CountedMemory::release(int32_t slot) {
    for (llama_context * context : slots_.contexts()) {
        llama_memory_seq_rm(llama_get_memory(context), slot, -1, -1);
    }
    set_count(slot, {});
}

void CountedMemory::stash(int32_t slot) {
    if (uses_stash(slot) && counts_[slot].computed > 0 && may_outlive_its_request(slot)) {
        slots_.stash(slot);
    }
}

void CountedMemory::vacate(int32_t slot) {
    stash(slot);
    clear(slot);
}

// A running request has all its prompt's blocks from the start, because the server computes an image whole.
void CountedMemory::account(int32_t slot) {
    const Seat & seat = seats_[slot];
    const Slots::Status status = slots_.status(slot);
    if (seat.request == nullptr && status.phase > Slots::Phase::seated) { // it decodes by itself
        const llama_pos last = llama_memory_seq_pos_max(llama_get_memory(slots_.contexts()[0]), slot);
        set_count(slot, {blocks_of(last + 1), 0});
    } else if (status.held == 0 && status.phase == Slots::Phase::idle) {
        if (counts_[slot].blocks > 0 || seat.is_anyones) { // for it searches all the cells
            clear(slot);
        }
    } else if (seat.parked.empty()) {
        set_count(slot, {blocks_of(status.held), status.held});
    }
    if (seat.request != nullptr && seat.request->is_running()) {
        if (status.phase != Slots::Phase::generating) {
            set_count(slot, {blocks_to_start(*seat.request), status.held});
        }
        if (status.phase != Slots::Phase::seated) {
            seat.request->computed = status.held;
        }
    }
}

void CountedMemory::on_end(int32_t slot) {
    if (!seats_[slot].parked.empty()) {
        clear(slot);
    }
}

int64_t CountedMemory::blocks_for(const Request & request, int32_t tokens) const {
    return std::max<int64_t>(0, blocks_of(request.computed + tokens) - counts_[request.sequence].blocks);
}

int64_t CountedMemory::blocks_to_start(const Request & request) const {
    return blocks_of(std::max(request.length(), slots_.status(request.sequence).held));
}

// What `from` has computed of the request's prompt, and may give it.
int32_t CountedMemory::lendable(int32_t from, const Request & request) const {
    const Seat & seat = seats_[from];
    const Scope & scope = seats_[request.sequence].scope;
    const bool lends = seat.origin != Seat::Origin::moved && !seat.is_anyones && may_reuse(from, scope);
    if (counts_[from].computed == 0 || !scope.shares || (from != request.sequence && !lends)) {
        return 0;
    }
    return std::min({slots_.common_length(from, request.sequence), counts_[from].computed, request.length() - 1});
}

// Its tokens are an estimate, until the server has seen what it can reuse.
Start CountedMemory::find_start(const Request & request) const {
    Start start;
    start.blocks = blocks_to_start(request) - counts_[request.sequence].blocks;
    start.shares = slots_.status(request.sequence).phase == Slots::Phase::seated;
    for (int32_t from = 0; start.shares && from < slots_.count(); ++from) {
        start.tokens = std::max(start.tokens, lendable(from, request));
    }
    return start;
}

void CountedMemory::start(Request & request, const Start & start) {
    const int32_t slot = request.sequence;
    unpark(slot);
    const Slots::Status status = slots_.status(slot);
    set_count(slot, {blocks_to_start(request), status.held});
    request.computed = status.phase == Slots::Phase::seated ? start.tokens : status.held;
}

void CountedMemory::stop(Request & request) {
    const int32_t slot = request.sequence;
    slots_.status(slot).phase == Slots::Phase::seated ? vacate(slot) : park(slot);
}

// Gives the slot the best that any slot or the stash has. The server cuts it to the prompt before it computes anything.
void CountedMemory::on_prompt(int32_t slot) {
    const Request & request = *seats_[slot].request;
    const auto resumable = [&](int32_t from) {
        const int32_t tokens = lendable(from, request);
        return tokens > 0 ? slots_.resumable_length(from, tokens) : 0;
    };
    const auto best_lender = [&] {
        std::pair best(slot, resumable(slot));
        for (int32_t from = 0; from < slots_.count(); ++from) {
            const int32_t tokens = resumable(from);
            best = tokens > best.second ? std::pair(from, tokens) : best;
        }
        return best;
    };
    if (2 * resumable(slot) < counts_[slot].computed) {
        stash(slot);
    }
    const Slots::Stashed stashed = uses_stash(slot) ? slots_.best_stashed(slot) : Slots::Stashed();
    const int32_t common = std::min(stashed.common, request.length() - 1);
    const bool stash_is_best = common > std::max(best_lender().second, lendable(slot, request));
    if (stash_is_best && find_room_for(slot, stashed.length)) {
        slots_.load_stashed(slot);
        seats_[slot].origin = Seat::Origin::computed;
    } else if (const int32_t from = best_lender().first; from != slot) {
        slots_.copy(from, slot, counts_[from].computed);
        seats_[slot].origin = seats_[from].origin;
    }
    keep_sound_state(request);
    counts_[slot].computed = 0;
}

// A saved state holds only the last window of a sliding-window layer, whether it was parked, stashed, or is a
// checkpoint or a file. The server may take it for more, and would then compute with keys missing.
void CountedMemory::keep_sound_state(const Request & request) {
    const int32_t slot = request.sequence;
    const int32_t tokens = std::min(slots_.common_length(slot, slot), request.length() - 1);
    if (tokens == 0) {
        return;
    }
    slots_.drop_unsound_checkpoints(slot, tokens);
    if (slots_.resumable_length(slot, tokens) == 0) {
        const Count count = counts_[slot];
        clear(slot);
        set_count(slot, count);
    }
}

bool CountedMemory::find_room_for(int32_t slot, int32_t tokens) {
    const auto fits = [&] { return blocks_of(tokens) - counts_[slot].blocks <= available_blocks(); };
    while (!fits() && evict_kept_request()) {
    }
    return fits();
}

void CountedMemory::describe(ServerStats & stats) const {
    SlotMemory::describe(stats);
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        const Seat & seat = seats_[slot];
        const bool runs = seat.request != nullptr ? seat.request->is_running() : seat.task >= 0;
        stats.used_blocks += runs ? counts_[slot].blocks : 0;
    }
    stats.free_blocks = std::max<int64_t>(0, available_blocks());
}

} // namespace ggml_paged
