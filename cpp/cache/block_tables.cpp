#include "cpp/cache/block_tables.h"

#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"

#include <algorithm>

namespace ggml_paged {

void BlockTables::append(int32_t sequence, int32_t tokens, int32_t * slots, ggml_paged_copy * copy) {
    require_at_least(sequence, 0, "sequence");
    require_at_least(tokens, 0, "tokens");
    const int64_t needed = pool_.blocks_to_append(tail(sequence), tokens);
    if (needed > pool_.free_blocks()) {
        fail(GGML_PAGED_POOL_FULL, "sequence ", sequence, " needs ", needed, " more blocks for ", tokens,
             " tokens but ", pool_.free_blocks(), " of ", pool_.blocks(), " are free");
    }
    const int32_t in_tail_block = length(sequence) % pool_.block_size();
    const bool must_copy = tokens > 0 && in_tail_block > 0 && !pool_.can_extend(tail(sequence));
    if (must_copy && copy == nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "sequence ", sequence, " shares its last block, so `copy` may not be NULL");
    }

    ggml_paged_copy order{};
    if (tokens > 0) {
        Table & table = table_with_room(sequence, needed);
        if (must_copy) {
            // The old block has another holder, so it cannot be handed back out here.
            order.from_block = table.blocks.back();
            order.tokens = in_tail_block;
            shrink(table, table.length - in_tail_block);
            for (int32_t i = 0; i < in_tail_block; ++i) {
                push_token(table);
            }
            order.to_block = table.blocks.back();
        }
        for (int32_t i = 0; i < tokens; ++i) {
            const int32_t slot = push_token(table);
            if (slots != nullptr) {
                slots[i] = slot;
            }
        }
    }
    if (copy != nullptr) {
        *copy = order;
    }
}

void BlockTables::fork(int32_t parent, int32_t child) {
    require_at_least(child, 0, "child");
    const Table & original = existing(parent);
    if (!tables_.try_emplace(child, original).second) {
        fail(GGML_PAGED_EXISTS, "cannot fork into sequence ", child, ", which holds tokens: release it first");
    }
    for (int32_t i = 0; i < original.length; ++i) {
        pool_.retain(slot_of(original, i));
    }
}

void BlockTables::truncate(int32_t sequence, int32_t length) {
    require_range(length, 0, existing(sequence).length, "the length to keep");
    shrink(tables_.at(sequence), length);
    if (length == 0) {
        tables_.erase(sequence);
    }
}

void BlockTables::release(int32_t sequence) {
    if (length(sequence) > 0) {
        truncate(sequence, 0);
    }
}

std::vector<int32_t> BlockTables::sequences() const {
    std::vector<int32_t> ids;
    ids.reserve(tables_.size());
    for (const auto & entry : tables_) {
        ids.push_back(entry.first);
    }
    return ids;
}

int32_t BlockTables::length(int32_t sequence) const {
    const auto found = tables_.find(sequence);
    return found == tables_.end() ? 0 : found->second.length;
}

Tail BlockTables::tail(int32_t sequence) const {
    const auto found = tables_.find(sequence);
    return found == tables_.end() ? Tail() : slot_of(found->second, found->second.length - 1);
}

void BlockTables::runs(int32_t sequence, std::vector<ggml_paged_run> & out) const {
    const int32_t tokens = length(sequence);
    for (int32_t i = 0; i < tokens; i += pool_.block_size()) {
        out.push_back({slot_of(existing(sequence), i), std::min(pool_.block_size(), tokens - i), i});
    }
}

const BlockTables::Table & BlockTables::existing(int32_t sequence) const {
    const auto found = tables_.find(sequence);
    if (found == tables_.end()) {
        fail(GGML_PAGED_NOT_FOUND, "there is no sequence ", sequence);
    }
    return found->second;
}

BlockTables::Table & BlockTables::table_with_room(int32_t sequence, size_t more_blocks) {
    const auto found = tables_.find(sequence);
    if (found == tables_.end()) {
        Table table;
        table.blocks.reserve(more_blocks);
        return tables_.emplace(sequence, std::move(table)).first->second;
    }
    std::vector<int32_t> & blocks = found->second.blocks;
    if (blocks.size() + more_blocks > blocks.capacity()) {
        blocks.reserve(blocks.size() + std::max(more_blocks, blocks.size()));
    }
    return found->second;
}

int32_t BlockTables::slot_of(const Table & table, int32_t index) const {
    return table.blocks[index / pool_.block_size()] * pool_.block_size() + index % pool_.block_size();
}

// The caller has seen to it that a block is free, that the table has room, and that the tail is the table's own.
int32_t BlockTables::push_token(Table & table) noexcept {
    if (table.length % pool_.block_size() == 0) {
        // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
        table.blocks.push_back(*pool_.place(std::nullopt) / pool_.block_size());
    }
    const int32_t slot = slot_of(table, table.length++);
    pool_.retain(slot);
    return slot;
}

void BlockTables::shrink(Table & table, int32_t length) noexcept {
    while (table.length > length) {
        pool_.release(slot_of(table, --table.length));
    }
    table.blocks.resize(ceil_div(length, pool_.block_size()));
}

} // namespace ggml_paged
