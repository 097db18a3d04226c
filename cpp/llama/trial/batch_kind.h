// Says which of the trial's kinds of batch a micro-batch is most like.
#pragma once

#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/trial/verdict.h"

#include <llama-graph.h>

#include <algorithm>

namespace ggml_paged {

// A graph that was built for one kind of batch is not reused for another.
class BatchKindInput : public llm_graph_input_i {
public:
    BatchKindInput(const CellTables & tables, const llama_ubatch & ubatch) : tables_(tables), kind_(kind_of(ubatch)) {}

    const CellTables & tables() const { return tables_; }
    BatchKind kind() const { return kind_; }

    bool can_reuse(const llm_graph_params & graph) override { return kind_of(graph.ubatch) == kind_; }
    void set_input(const llama_ubatch *) override {}

private:
    static constexpr uint32_t min_prefill_tokens = 32;

    // A batch has a shared prefix if its sequences together have at least twice as many keys as cells.
    BatchKind kind_of(const llama_ubatch & ubatch) const {
        if (ubatch.n_tokens >= ubatch.n_seqs_unq + min_prefill_tokens) {
            return BatchKind::prefill;
        }
        if (ubatch.n_tokens >= 2 * ubatch.n_seqs_unq) {
            return BatchKind::drafts;
        }
        std::vector<ggml_paged_run> runs;
        for (uint32_t i = 0; ubatch.n_seqs_unq > 1 && i < ubatch.n_seqs_unq; ++i) {
            tables_.runs(ubatch.seq_id_unq[i], runs);
        }
        std::sort(runs.begin(), runs.end(), [](const auto & a, const auto & b) { return a.slot < b.slot; });
        int64_t keys = 0;
        int64_t cells = 0;
        int32_t end = 0;
        for (const ggml_paged_run & run : runs) {
            keys += run.length;
            cells += std::max(0, run.slot + run.length - std::max(run.slot, end));
            end = std::max(end, run.slot + run.length);
        }
        return cells > 0 && keys >= 2 * cells ? BatchKind::shared_prefix : BatchKind::decode;
    }

    const CellTables & tables_;
    BatchKind kind_;
};

} // namespace ggml_paged
