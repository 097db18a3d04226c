#include "cpp/cache/block_tables.h"

#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr int64_t max_sequences = 1 << 20;

} // namespace

void BlockTables::append(int32_t sequence, int32_t tokens, int32_t * cells, ggml_paged_copy * copy) {
    require_at_least(sequence, 0, "sequence");
    require_at_least(tokens, 0, "tokens");
    const int64_t needed = pool_.blocks_to_append(tail(sequence), tokens);
    if (needed > pool_.available_blocks() + freed_by_sliding(sequence)) {
        fail(GGML_PAGED_POOL_FULL, "sequence ", sequence, " needs ", needed, " more blocks for ", tokens,
             " tokens but ", pool_.available_blocks(), " of ", pool_.blocks(), " are free");
    }
    require_within_limit(int64_t{length(sequence)} + tokens, Prefix::max_length, "the sequence's length");
    const int32_t in_tail_block = length(sequence) % pool_.block_size();
    const bool must_copy = tokens > 0 && in_tail_block > 0 && !pool_.can_extend(tail(sequence));
    if (must_copy && copy == nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "sequence ", sequence, " shares its last block, so `copy` may not be NULL");
    }

    ggml_paged_copy copy_on_write{};
    if (tokens > 0) {
        Table & table = table_with_capacity(sequence, needed);
        slide(sequence);
        prefixes().evict_until_free(needed);
        if (must_copy) {
            // Copy-on-write moves the tail to a new block. The old block is shared or pinned, so releasing it here
            // cannot free it.
            copy_on_write.from_block = table.blocks.back();
            copy_on_write.tokens = in_tail_block;
            shrink(table, table.length - in_tail_block);
            for (int32_t i = 0; i < in_tail_block; ++i) {
                push_token(table);
            }
            copy_on_write.to_block = table.blocks.back();
        }
        for (int32_t i = 0; i < tokens; ++i) {
            const int32_t cell = push_token(table);
            if (cells != nullptr) {
                cells[i] = cell;
            }
        }
    }
    if (copy != nullptr) {
        *copy = copy_on_write;
    }
}

void BlockTables::fork(int32_t parent, int32_t child, int32_t length) {
    require_at_least(child, 0, "child");
    Table copy = existing(parent);
    set_length(copy, length);
    if (tables_.count(child) > 0) {
        fail(GGML_PAGED_EXISTS, "cannot fork into sequence ", child, ", which holds tokens: release it first");
    }
    const Table & table = add(child, std::move(copy));
    for (int32_t i = table.first_held * pool_.block_size(); i < length; ++i) {
        pool_.retain(cell_of(table, i));
    }
}

void BlockTables::check_truncate(int32_t sequence, int32_t length) const {
    const Table & table = existing(sequence);
    require_range(length, 0, table.length, "the length to keep");
    if (length > 0 && first_block_needed(length) < table.first_held) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "sequence ", sequence, " cannot go back to ", length,
             " tokens: those before ", table.first_held * pool_.block_size(), " have left the window");
    }
}

void BlockTables::drop_after(int32_t sequence, int32_t length) {
    if (const auto found = tables_.find(sequence); found != tables_.end()) {
        shrink(found->second, length);
        if (length == 0) {
            tables_.erase(found);
        }
    }
}

void BlockTables::attach(int32_t sequence, int32_t block, const int32_t *) {
    Table & table = table_with_capacity(sequence, 1);
    table.blocks.push_back(block);
    table.first_held += block < 0 ? 1 : 0;
    set_length(table, table.length + pool_.block_size());
    for (int32_t i = 0; block >= 0 && i < pool_.block_size(); ++i) {
        pool_.retain(block * pool_.block_size() + i);
    }
}

void BlockTables::slide(int32_t sequence) noexcept {
    const auto found = window() > 0 ? tables_.find(sequence) : tables_.end();
    if (found == tables_.end()) {
        return;
    }
    for (Table & table = found->second; table.first_held < first_block_needed(table.length); ++table.first_held) {
        for (int32_t i = 0; i < pool_.block_size(); ++i) {
            pool_.release(table.blocks[table.first_held] * pool_.block_size() + i);
        }
        table.blocks[table.first_held] = -1;
    }
}

// Returns how many blocks `slide` would free. A sequence that holds any cell of a block holds its first cell, so the
// reference count of that cell is the number of sequences that hold the block.
int32_t BlockTables::freed_by_sliding(int32_t sequence) const {
    int32_t freed = 0;
    if (window() > 0 && length(sequence) > 0) {
        const Table & table = existing(sequence);
        for (int32_t i = table.first_held; i < first_block_needed(table.length); ++i) {
            freed += pool_.references(table.blocks[i] * pool_.block_size()) == 1 ? 1 : 0;
        }
    }
    return freed;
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
    return found == tables_.end() ? Tail() : found->second.last_cell;
}

void BlockTables::runs(int32_t sequence, std::vector<ggml_paged_run> & out) const {
    const int32_t tokens = length(sequence);
    const int32_t first = tokens > 0 ? existing(sequence).first_held * pool_.block_size() : 0;
    for (int32_t i = first; i < tokens; i += pool_.block_size()) {
        out.push_back({cell_of(existing(sequence), i), std::min(pool_.block_size(), tokens - i), i});
    }
}

const BlockTables::Table & BlockTables::existing(int32_t sequence) const {
    const auto found = tables_.find(sequence);
    if (found == tables_.end()) {
        fail(GGML_PAGED_NOT_FOUND, "there is no sequence ", sequence);
    }
    return found->second;
}

BlockTables::Table & BlockTables::add(int32_t sequence, Table table) {
    require_within_limit(static_cast<int64_t>(tables_.size()) + 1, max_sequences, "the number of sequences");
    return tables_.emplace(sequence, std::move(table)).first->second;
}

BlockTables::Table & BlockTables::table_with_capacity(int32_t sequence, size_t more_blocks) {
    const auto found = tables_.find(sequence);
    if (found == tables_.end()) {
        Table table;
        table.blocks.reserve(more_blocks);
        return add(sequence, std::move(table));
    }
    std::vector<int32_t> & blocks = found->second.blocks;
    if (blocks.size() + more_blocks > blocks.capacity()) {
        blocks.reserve(blocks.size() + std::max(more_blocks, blocks.size()));
    }
    return found->second;
}

int32_t BlockTables::cell_of(const Table & table, int32_t index) const {
    return table.blocks[index / pool_.block_size()] * pool_.block_size() + index % pool_.block_size();
}

// Appends one token and returns its cell. The caller must ensure that a block is free if one is needed, that the table
// has the capacity, and that the tail is not shared.
int32_t BlockTables::push_token(Table & table) noexcept {
    ++table.last_cell;
    if (table.length++ % pool_.block_size() == 0) {
        table.last_cell = *pool_.place(std::nullopt); // NOLINT(bugprone-unchecked-optional-access)
        table.blocks.push_back(table.last_cell / pool_.block_size());
    }
    pool_.retain(table.last_cell);
    return table.last_cell;
}

void BlockTables::shrink(Table & table, int32_t length) noexcept {
    while (table.length > std::max(length, table.first_held * pool_.block_size())) {
        pool_.release(cell_of(table, --table.length));
    }
    set_length(table, length);
}

// `length` must not exceed what the table's blocks hold.
void BlockTables::set_length(Table & table, int32_t length) const noexcept {
    table.length = length;
    table.blocks.resize(ceil_div(length, pool_.block_size()));
    table.last_cell = length > 0 ? cell_of(table, length - 1) : 0;
}

} // namespace ggml_paged
