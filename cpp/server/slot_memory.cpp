#include "cpp/server/slot_memory.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"
#include "cpp/common/memory.h"
#include "cpp/llama/paged_context.h"

#include <algorithm>

namespace ggml_paged {
namespace {

// By default the swap space is as large as stock's prompt cache, whose place it takes, if memory allows.
int64_t swap_bytes_for(const llama_context & context, const ServerSetup & setup) {
    if (setup.options.swap_mib >= 0) {
        return int64_t{setup.options.swap_mib} << 20;
    }
    const int64_t cache_ram = setup.cache_ram_mib < 0 ? INT64_MAX : int64_t{setup.cache_ram_mib} << 20;
    const int64_t available = available_host_bytes();
    const int64_t pool = std::min(memory_bytes(context), available / 2); // It is committed only as it fills.
    return std::min(cache_ram, (available - pool) / 2);
}

} // namespace

SlotMemory::SlotMemory(Slots & slots, const ServerSetup & setup, int32_t blocks, int32_t block_size)
    : slots_(slots), seats_(slots.count()), swap_bytes_(swap_bytes_for(*slots.contexts()[0], setup)), blocks_(blocks),
      block_size_(block_size), saves_slots_(setup.saves_slots), exact_(setup.exact) {}

int64_t SlotMemory::blocks_of(int32_t tokens) const {
    return std::min(ceil_div(tokens, block_size_), blocks_);
}

bool SlotMemory::may_reuse(int32_t slot, const Scope & scope) const {
    return scope.shares && may_outlive_its_request(slot) && (seats_[slot].is_anyones || seats_[slot].scope == scope);
}

bool SlotMemory::may_outlive_its_request(int32_t slot) const {
    return !exact_ || seats_[slot].origin == Seat::Origin::computed;
}

void SlotMemory::adopt(int32_t slot, const Scope & scope) {
    seats_[slot].scope = {scope.adapters, scope.salt, true};
    seats_[slot].is_anyones = false;
}

void SlotMemory::clear(int32_t slot) {
    SlotMemory::erase(slot);
    slots_.clear(slot);
}

void SlotMemory::erase(int32_t slot) {
    release(slot);
    drop_parked(slot);
    seats_[slot].origin = Seat::Origin::computed;
    seats_[slot].is_anyones = false;
}

void SlotMemory::park(int32_t slot) {
    Seat & seat = seats_[slot];
    const auto save = [&] {
        for (llama_context * context : slots_.contexts()) {
            std::vector<uint8_t> & state = seat.parked.emplace_back(llama_state_seq_get_size(context, slot));
            parked_bytes_ += static_cast<int64_t>(state.size());
            bytes_out_ += static_cast<int64_t>(state.size());
            seat.lost |= llama_state_seq_get_data(context, state.data(), state.size(), slot) != state.size();
        }
    };
    if (slots_.status(slot).held > 0 && !try_or_skip(save)) {
        seat.lost = true;
    }
    release(slot);
}

void SlotMemory::unpark(int32_t slot) {
    Seat & seat = seats_[slot];
    if (seat.parked.empty()) {
        return;
    }
    make_room(blocks_of(slots_.status(slot).held));
    const std::vector<llama_context *> contexts = slots_.contexts();
    for (size_t i = 0; i < seat.parked.size() && !seat.lost; ++i) {
        const std::vector<uint8_t> & state = seat.parked[i];
        seat.lost = llama_state_seq_set_data(contexts[i], state.data(), state.size(), slot) != state.size();
        bytes_in_ += static_cast<int64_t>(state.size());
    }
    drop_parked(slot);
}

void SlotMemory::drop_parked(int32_t slot) {
    for (const std::vector<uint8_t> & state : seats_[slot].parked) {
        parked_bytes_ -= static_cast<int64_t>(state.size());
    }
    seats_[slot].parked.clear();
}

template <typename Predicate>
std::optional<int32_t> SlotMemory::least_recently_used(const Predicate & qualifies) const {
    std::optional<int32_t> oldest;
    int64_t oldest_use = INT64_MAX;
    for (int32_t slot = 0; slot < slots_.count(); ++slot) {
        const Slots::Status status = slots_.status(slot);
        if (status.held > 0 && status.last_used < oldest_use && qualifies(seats_[slot], status.phase)) {
            oldest = slot;
            oldest_use = status.last_used;
        }
    }
    return oldest;
}

// Idle slots go before those whose request is waiting to reuse what they hold.
bool SlotMemory::evict_kept_request() {
    const auto is_idle = [](const Seat & seat, Slots::Phase) { return seat.task < 0 && seat.parked.empty(); };
    const auto is_waiting = [](const Seat & seat, Slots::Phase phase) {
        return phase == Slots::Phase::seated && seat.request && !seat.request->is_running() && seat.parked.empty();
    };
    if (const std::optional<int32_t> slot = least_recently_used(is_idle)) {
        if (saves_slots_ && seats_[*slot].scope.shares) {
            park_idle(*slot);
        } else {
            vacate(*slot);
        }
        return true;
    }
    if (const std::optional<int32_t> slot = least_recently_used(is_waiting)) {
        seats_[*slot].origin == Seat::Origin::restored ? park(*slot) : vacate(*slot);
        return true;
    }
    return false;
}

// So that a client can still save it. The oldest make way, when the swap space is full.
void SlotMemory::park_idle(int32_t slot) {
    park(slot);
    const auto is_parked = [](const Seat & seat, Slots::Phase) { return seat.task < 0 && !seat.parked.empty(); };
    std::optional<int32_t> oldest;
    while (parked_bytes_ > swap_bytes_ && (oldest = least_recently_used(is_parked))) {
        clear(*oldest);
    }
    if (seats_[slot].lost) {
        clear(slot);
    }
}

void SlotMemory::describe(ServerStats & stats) const {
    stats.blocks = blocks_;
    stats.block_size = block_size_;
    stats.swap_bytes = parked_bytes_;
    stats.swapped_out_bytes = bytes_out_;
    stats.swapped_in_bytes = bytes_in_;
}

} // namespace ggml_paged
