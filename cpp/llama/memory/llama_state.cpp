#include "cpp/llama/memory/llama_state.h"

#include "cpp/common/hash.h"
#include "cpp/llama/memory/saved_cells.h"
#include "cpp/llama/memory/snapshot_io.h"
#include "cpp/llama/paged_context.h"
#include "cpp/versions/library.h"

#include <llama-context.h>
#include <llama-memory-recurrent.h>
#include <llama-model.h>

#include <algorithm>
#include <map>

namespace ggml_paged {
namespace {

// This is part of a stored snapshot's key. Raise it whenever the layout that `save` writes changes. The recurrent
// state in it is in llama.cpp's own format, whose reader checks the type and the size of each tensor.
constexpr int snapshot_layout = 1;

// A draft model may attend to the model's own cells, and then has no memory to keep.
bool borrows_cells(const llama_context & context) {
    const std::vector<llama_kv_cache *> caches =
        context.get_memory() != nullptr ? caches_of(*context.get_memory()) : std::vector<llama_kv_cache *>();
    return !caches.empty() && ggml_paged_cache_access::borrows_cells(*caches[0]);
}

// Returns the position of the last token that the sequence's state has seen, or -1 if it has none.
int32_t last_position(const llama_memory_recurrent & memory, int32_t sequence) {
    const int32_t cell = memory.cells[sequence].tail;
    return cell >= 0 ? memory.cells[cell].pos : -1;
}

hooks::Cells last_partial_block(const CellTables & full, int32_t sequence, int32_t length) {
    const int32_t first = length / full.pool().block_size() * full.pool().block_size();
    return full.cells_of(sequence, first, std::min(length, full.length(sequence)) - first);
}

hooks::Cells unexpired_cells(const CellTables & window, int32_t sequence) {
    const auto & entries = window.cells().seq_pos_get(sequence);
    hooks::Cells cells;
    for (auto entry = entries.rbegin();
         entry != entries.rend() && !window.attention_window().has_expired(entry->first, entries.rbegin()->first);
         ++entry) {
        cells.push_back(entry->second);
    }
    std::reverse(cells.begin(), cells.end());
    return cells;
}

} // namespace

const char * why_not_indexed(const llama_context & context) {
    if (PagedContext::of(context) == nullptr) {
        return "the paged path is off";
    }
    if (context.get_memory() == nullptr) {
        return "this model keeps no cache";
    }
    return is_causal(context) ? nullptr : "without causal attention, a token's KV depends on the tokens after it";
}

const char * why_opaque(const std::vector<llama_context *> & contexts) {
    for (const llama_context * context : contexts) {
        if (const char * reason = why_not_indexed(*context)) {
            return reason;
        }
        const PagedContext & paged = *PagedContext::of(*context);
        llama_memory_i & memory = *context->get_memory();
        const bool is_recurrent = caches_of(memory).empty() && recurrent_memory_of(memory) != nullptr;
        if (!paged.has_pools() && !borrows_cells(*context) && !is_recurrent) {
            return paged.why_no_pool().c_str();
        }
    }
    return nullptr;
}

const char * why_opaque(const std::vector<llama_context *> & contexts, bool has_drafts, bool has_projector) {
    if (const char * reason = why_opaque(contexts)) {
        return reason;
    }
    const LlamaState state(contexts);
    if (contexts.back()->get_model().arch_name() == "eagle3" && (state.is_required() || has_projector)) {
        return "an EAGLE3 draft model stays a token behind the model's blocks";
    }
    return state.why_windows_may_not_fit(has_drafts);
}

std::string draft_model_id(const llama_context & context, const std::string & kv_types) {
    const llama_model & model = context.get_model();
    std::string text = model.desc() + " " + std::to_string(model.n_elements());
    for (const auto & [key, value] : std::map(model.gguf_kv.begin(), model.gguf_kv.end())) {
        text.append(" ").append(key).append("=").append(value);
    }
    text += kv_types;
    return "draft " + std::to_string(hash_bytes(0, text.data(), text.size()));
}

LlamaState::LlamaState(const std::vector<llama_context *> & contexts, DrafterState drafter)
    : drafter_(std::move(drafter)) {
    for (llama_context * context : contexts) {
        Memory memory{context, nullptr, nullptr, recurrent_memory_of(*context->get_memory())};
        for (const std::shared_ptr<CellTables> & pool : PagedContext::of(*context)->pools()) {
            if (pool->attention_window().slides()) {
                memory.window = pool.get();
            } else {
                memory.full = pool.get();
            }
        }
        memories_.push_back(memory);
    }
}

std::vector<CellTables *> LlamaState::pools() const {
    std::vector<CellTables *> pools;
    for (const Memory & memory : memories_) {
        if (memory.full != nullptr) {
            pools.push_back(memory.full);
        }
    }
    return pools;
}

int64_t LlamaState::max_size() const {
    size_t bytes = sizeof(uint64_t);
    for (const Memory & memory : memories_) {
        if (memory.full != nullptr) {
            bytes += saved_size(*memory.full, memory.full->pool().block_size());
        }
        if (memory.window != nullptr) {
            bytes += saved_size(*memory.window,
                                std::min(memory.window->attention_window().size, memory.window->cells().size()));
        }
        for (size_t layer = 0; memory.recurrent != nullptr && layer < memory.recurrent->r_l.size(); ++layer) {
            for (const ggml_tensor * tensor : {memory.recurrent->r_l[layer], memory.recurrent->s_l[layer]}) {
                bytes += 32 + (tensor != nullptr
                                   ? ggml_nbytes(tensor) / memory.recurrent->size / (1 + memory.recurrent->n_rs_seq)
                                   : 0);
            }
            if (const ggml_tensor * tensor = by_version::ngram_state(*memory.recurrent, layer, by_version::best)) {
                bytes += 32 + tensor->nb[1];
            }
        }
    }
    return static_cast<int64_t>(bytes + drafter_.read(0).size());
}

const char * LlamaState::why_windows_may_not_fit(bool copies_state) const {
    for (const Memory & memory : memories_) {
        if (memories_[0].full == nullptr && memory.full != nullptr) {
            return "only the draft model has full-attention layers";
        }
        if (memory.window == nullptr) {
            continue;
        }
        const int64_t windows = int64_t{memory.window->attention_window().size} * llama_n_seq_max(memory.context);
        const bool has_room = memory.window->pool().cells() >= windows + llama_n_ubatch(memory.context);
        if (!has_room && memories_[0].full == nullptr) {
            return "every layer has a sliding window, and the context is too small for a window in each slot";
        }
        if (!has_room && copies_state && memory.recurrent != nullptr) {
            return "drafts copy this model's sliding window, and the context is too small for a window in each slot";
        }
    }
    return nullptr;
}

bool LlamaState::is_required() const {
    return std::any_of(memories_.begin(), memories_.end(),
                       [](const Memory & memory) { return memory.window != nullptr || memory.recurrent != nullptr; });
}

std::string LlamaState::id() const {
    std::string id = "layout " + std::to_string(snapshot_layout);
    for (size_t i = 1; i < memories_.size(); ++i) {
        id += ", " + id_of(memories_[i]);
    }
    return id;
}

std::string LlamaState::id_of(const CellTables & pool) const {
    return id_of(
        *std::find_if(memories_.begin(), memories_.end(), [&](const Memory & memory) { return memory.full == &pool; }));
}

std::string LlamaState::id_of(const Memory & memory) {
    std::string kv_types;
    for (const CellTables * pool : {memory.full, memory.window}) {
        kv_types += pool != nullptr ? pool->content().types() : "";
    }
    return draft_model_id(*memory.context, kv_types);
}

int32_t LlamaState::length(int32_t sequence) const {
    const Memory & memory = memories_[0];
    if (memory.full != nullptr) {
        return memory.full->length(sequence);
    }
    return 1 + (memory.window != nullptr ? memory.window->cells().seq_pos_max(sequence)
                                         : last_position(*memory.recurrent, sequence));
}

void LlamaState::save(int32_t sequence, SnapshotWriter & out) const {
    for (const Memory & memory : memories_) {
        memory.context->synchronize();
        if (memory.full != nullptr) {
            save_cells(*memory.full, last_partial_block(*memory.full, sequence, length(sequence)), out);
        }
        if (memory.window != nullptr) {
            save_cells(*memory.window, unexpired_cells(*memory.window, sequence), out);
        }
        if (memory.recurrent != nullptr) {
            memory.recurrent->state_write(out, sequence); // This leaves out any drafts that were rejected.
        }
    }
    out.write_field(drafter_.read(sequence));
}

size_t LlamaState::size(int32_t sequence) const {
    SnapshotWriter counter(nullptr);
    save(sequence, counter);
    return counter.n_bytes();
}

bool LlamaState::read(int32_t sequence, char * to) const {
    SnapshotWriter out(to);
    return try_or_skip([&] { save(sequence, out); });
}

bool LlamaState::write(int32_t sequence, int32_t length, const std::string & snapshot) {
    SnapshotReader in(snapshot);
    const auto restore = [&] {
        for (const Memory & memory : memories_) {
            if (memory.full != nullptr) {
                restore_cells(*memory.full, sequence, in);
            }
            if (memory.window != nullptr) {
                restore_cells(*memory.window, sequence, in, memories_[0].full);
            }
            if (memory.recurrent != nullptr) {
                memory.context->synchronize();
                memory.recurrent->state_read(in, sequence);
            }
        }
        const std::string_view drafter_state = in.read_field();
        if (this->length(sequence) != length || !in.is_at_end()) {
            fail(GGML_PAGED_INTERNAL, "the snapshot is of another length or layout");
        }
        drafter_.write(sequence, std::string(drafter_state));
    };
    return try_or_skip(restore);
}

// Under M-RoPE the result may be too low after an image that ends the sequence, which errs on the safe side.
int32_t LlamaState::position_after(int32_t sequence, int32_t length) const {
    return memories_[0].full != nullptr ? memories_[0].full->position_after(sequence, length) : length;
}

// True if the window has every key that the token at `position` attends to, and the token before it.
bool LlamaState::has_window_for(const CellTables & window, int32_t sequence, int32_t position) const {
    const int32_t first = window.cells().seq_pos_min(sequence);
    if (first < 0 || first >= position) {
        return false;
    }
    // Under M-RoPE an image's tokens share a position, so the window may have lost some tokens of its first position.
    const CellTables * full = memories_[0].full;
    const bool has_whole_first =
        full == nullptr || window.tokens_at(sequence, first) >= full->tokens_at(sequence, first);
    const int32_t last_lost = has_whole_first ? first - 1 : first;
    return last_lost < 0 || window.attention_window().has_expired(last_lost, position - 1);
}

// A draft model that has nothing of the sequence only drafts worse, and so does not count.
bool LlamaState::can_resume(int32_t sequence, const Prefix & /*prefix*/, int32_t length) const {
    const int32_t position = position_after(sequence, length);
    return std::all_of(memories_.begin(), memories_.end(), [&](const Memory & memory) {
        const bool is_draft = &memory != memories_.data();
        if (memory.recurrent != nullptr) {
            const int32_t last = last_position(*memory.recurrent, sequence);
            if (length != this->length(sequence) || last >= position || (last < 0 && !is_draft)) {
                return false;
            }
        }
        return memory.window == nullptr || (is_draft && memory.window->length(sequence) == 0) ||
               has_window_for(*memory.window, sequence, position);
    });
}

// llama.cpp rolls a recurrent state back past rejected drafts only when the state's own sequence next decodes. So if it
// can roll back, the state is copied. Otherwise it is shared until one of its sequences decodes.
bool LlamaState::fork(int32_t parent, int32_t child, int32_t length) {
    const int32_t position = position_after(parent, length);
    return try_or_skip([&] {
        for (const Memory & memory : memories_) {
            if (memory.window != nullptr) {
                const auto & entries = memory.window->cells().seq_pos_get(parent);
                for (auto entry = entries.begin(); entry != entries.end() && entry->first < position; ++entry) {
                    memory.window->add_cell(child, entry->second, memory.window->token_in(entry->second));
                }
            }
            if (memory.recurrent != nullptr && memory.recurrent->n_rs_seq > 0) {
                memory.context->synchronize();
                copy_state(*memory.recurrent, parent, child);
            } else if (memory.recurrent != nullptr) {
                memory.recurrent->seq_cp(parent, child, -1, -1);
            }
        }
        drafter_.write(child, drafter_.read(parent));
    });
}

// A context that has a full-attention pool is cut back with its blocks.
bool LlamaState::truncate(int32_t sequence, const Prefix & prefix, int32_t length) {
    for (const Memory & memory : memories_) {
        if (memory.full == nullptr && memory.window != nullptr && memory.window->length(sequence) > 0) {
            memory.context->get_memory()->seq_rm(sequence, prefix.position_after(length), -1);
        }
    }
    return this->length(sequence) == length;
}

void LlamaState::release(int32_t sequence) {
    for (const Memory & memory : memories_) {
        if ((memory.window != nullptr && memory.window->length(sequence) > 0) ||
            (memory.recurrent != nullptr && last_position(*memory.recurrent, sequence) >= 0)) {
            memory.context->get_memory()->seq_rm(sequence, -1, -1);
        }
    }
}

} // namespace ggml_paged
