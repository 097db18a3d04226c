// Keeps a block table for each sequence, as vLLM's PagedAttention does.
#pragma once

#include "cpp/cache/tables.h"
#include "cpp/common/export.h"

#include <unordered_map>

namespace ggml_paged {

// Token i of a sequence lies at offset i % block_size of its block number i / block_size.
// ggml_paged/cache.h describes the operations. Each operation allocates before it changes anything, so that a failure
// leaves the tables as they were.
class GGML_PAGED_CLASS_API BlockTables : public Tables {
public:
    using Tables::Tables;

    // Appending to a shared block is a copy-on-write, which `copy` describes. Such a call throws if `copy` is null.
    void append(int32_t sequence, int32_t tokens, int32_t * cells, ggml_paged_copy * copy);

    // Throws if the sequence cannot be truncated to `length` tokens.
    void check_truncate(int32_t sequence, int32_t length) const;
    const std::vector<int32_t> & blocks(int32_t sequence) const { return existing(sequence).blocks; }

    std::vector<int32_t> sequences() const override;
    int32_t length(int32_t sequence) const override;
    Tail tail(int32_t sequence) const override;
    void runs(int32_t sequence, std::vector<ggml_paged_run> & out) const override;
    void slide(int32_t sequence) noexcept override;
    bool can_share() const override { return true; }
    void fork(int32_t parent, int32_t child, int32_t length) override;

protected:
    void drop_after(int32_t sequence, int32_t length) override;
    int32_t whole_block(int32_t sequence, int32_t index) const override { return blocks(sequence)[index]; }
    void attach(int32_t sequence, int32_t block, const int32_t * tokens) override;

private:
    struct Table {
        std::vector<int32_t> blocks;
        int32_t length = 0;
        int32_t last_cell = 0;  // The last token's cell is stored because every step asks for it.
        int32_t first_held = 0; // Earlier blocks have left the sliding window, and their entries are -1.
    };

    const Table & existing(int32_t sequence) const;
    Table & add(int32_t sequence, Table table);
    Table & table_with_capacity(int32_t sequence, size_t more_blocks);
    int32_t cell_of(const Table & table, int32_t index) const;
    int32_t freed_by_sliding(int32_t sequence) const;
    int32_t push_token(Table & table) noexcept;
    void set_length(Table & table, int32_t length) const noexcept;
    void shrink(Table & table, int32_t length) noexcept;

    std::unordered_map<int32_t, Table> tables_;
};

} // namespace ggml_paged
