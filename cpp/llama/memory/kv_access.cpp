// Gets a pool's memory ready before llama.cpp reads or writes it: runs the copies that are queued for a GPU, and maps
// or unmaps the memory that comes on demand.
#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"
#include "cpp/llama/gpu/on_demand_memory.h"
#include "cpp/llama/memory/cell_tables.h"

#include <llama-context.h>
#include <llama-impl.h>

namespace ggml_paged {

void CellTables::set_on_demand(std::shared_ptr<OnDemandMemory> memory) {
    on_demand_ = std::move(memory);
    pool_.set_backing(on_demand_.get());
}

void CellTables::synchronize() const {
    context_.synchronize();
}

void CellTables::commit_whole_pool() {
    if (on_demand_ &&
        !(on_demand_->try_commit(static_cast<int32_t>(cells_.size())) && pool_.try_commit(pool_.blocks()))) {
        fail(GGML_PAGED_OUT_OF_MEMORY, "the GPU has too little memory for the whole KV cache");
    }
    keeps_whole_pool_ = true;
}

void CellTables::release_free_memory() {
    context_.synchronize();
    content_.flush();
    content_.release_free_pages(pool_);
    if (on_demand_ && !keeps_whole_pool_) {
        on_demand_->shrink_to(pool_.extent() * pool_.block_size());
    }
}

// Stock attention also reads restored cells that no sequence holds, so memory is committed up to the last cell in use.
bool CellTables::prepare_for_tokens() {
    if (guard([&] { content_.flush(); }) != GGML_PAGED_OK) {
        LLAMA_LOG_ERROR("ggml-paged: %s\n", ggml_paged_last_error());
        return false;
    }
    pool_.undo_shrink();
    const int32_t occupied = ceil_div(static_cast<int32_t>(cells_.used_max_p1()), pool_.block_size());
    if (has_cells_without_memory_ || !pool_.try_commit(std::min(occupied, pool_.blocks()))) {
        LLAMA_LOG_ERROR("ggml-paged: the GPU had too little memory for the state that was restored: clear the cache\n");
        return false;
    }
    return true;
}

void hooks::before_save(CellTables & tables) {
    tables.content().flush();
}

} // namespace ggml_paged
