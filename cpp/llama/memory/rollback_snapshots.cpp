// Keeps a recurrent state able to roll back past rejected drafts, whatever else is in the batch.
//
// A micro-batch needs its sequences' states side by side, so llama.cpp moves the states that lie between them. A move
// leaves the state's rollback snapshots behind. If an earlier micro-batch of the same batch has just written those
// snapshots for a draft, rejecting the draft then aborts, or resumes from another sequence's snapshot.
#include "cpp/llama/options.h"
#include "cpp/versions/library.h"

#include <ggml-paged-hooks.h>
#include <llama-batch.h>
#include <llama-memory-recurrent.h>

#include <algorithm>
#include <map>
#include <tuple>

namespace ggml_paged {
namespace {

// Returns how many leading micro-batches can run before one moves the state of a sequence with draft tokens. This is a
// dry run, and changes nothing.
size_t harmless_count(llama_memory_recurrent & memory, const std::vector<llama_ubatch> & ubatches) {
    auto before = std::tuple(memory.cells, memory.used, memory.head);
    std::map<llama_seq_id, int32_t> drafted_cells;
    const auto has_moved = [&](const auto & entry) { return memory.cells[entry.first].tail != entry.second; };
    size_t count = 0;
    for (const llama_ubatch & ubatch : ubatches) {
        if (!memory.find_slot(ubatch) || std::any_of(drafted_cells.begin(), drafted_cells.end(), has_moved)) {
            break;
        }
        for (uint32_t first = 0; ubatch.n_seq_tokens > 1 && first < ubatch.n_tokens; first += ubatch.n_seq_tokens) {
            if (ubatch.output[first + ubatch.n_seq_tokens - 2]) { // Two outputs mean drafts: a prompt has only one.
                drafted_cells[ubatch.seq_id[first][0]] = memory.cells[ubatch.seq_id[first][0]].tail;
            }
        }
        ++count;
    }
    std::tie(memory.cells, memory.used, memory.head) = std::move(before);
    return count;
}

} // namespace

// From the first micro-batch that would move a state with drafts, the batch is split by sequence, because a micro-batch
// of one sequence moves no other sequence's state.
void hooks::keep_rollback_snapshots(llama_memory_recurrent & memory, llama_batch_allocr & batch,
                                    std::vector<llama_ubatch> & ubatches, uint32_t max_tokens, bool sequential) {
    const auto has_several_sequences = [](const llama_ubatch & ubatch) { return ubatch.n_seqs > 1; };
    if (memory.n_rs_seq == 0 || ubatches.empty() ||
        std::none_of(ubatches.begin() + 1, ubatches.end(), has_several_sequences) || !default_options().enabled) {
        return;
    }
    const size_t harmless = harmless_count(memory, ubatches);
    if (harmless == ubatches.size()) {
        return;
    }
    ubatches.clear();
    batch.split_reset();
    while (batch.get_n_used() < batch.get_n_tokens()) {
        ubatches.push_back(ubatches.size() < harmless
                               ? by_version::split_equal(batch, max_tokens, sequential, memory.n_rs_seq + 1)
                               : batch.split_seq(max_tokens));
    }
}

} // namespace ggml_paged
