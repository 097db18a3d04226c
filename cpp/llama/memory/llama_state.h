// Describes the memory of llama.cpp's contexts to the cache's Coordinator, for the server and the engine alike.
#pragma once

#include "cpp/cache/sequence_state.h"
#include "cpp/cache/tables.h"
#include "cpp/common/export.h"

#include <functional>
#include <vector>

struct llama_context;
class llama_memory_recurrent;

namespace ggml_paged {

class CellTables;
class SnapshotWriter;

// A drafter such as MTP keeps a few bytes for each sequence besides its context's memory, and snapshots keep them too.
struct DrafterState {
    std::function<std::string(int32_t sequence)> read = [](int32_t) { return std::string(); };
    std::function<void(int32_t sequence, const std::string & bytes)> write = [](int32_t, const std::string &) {};
};

// Returns why none of the context's KV can be reused, or null if it can go through the prefix index.
GGML_PAGED_API const char * why_not_indexed(const llama_context & context);

// Returns why LlamaState cannot describe the memory of a model's context and any draft model's, or null if it can.
// OpaqueState serves the others.
GGML_PAGED_API const char * why_opaque(const std::vector<llama_context *> & contexts);

// Returns the same for llama-server, whose drafts and images bring further reasons.
GGML_PAGED_API const char * why_opaque(const std::vector<llama_context *> & contexts, bool has_drafts,
                                       bool has_projector);

// Names a draft model by its metadata, and by `kv_types`. That is enough, because its KV changes no answer.
std::string draft_model_id(const llama_context & context, const std::string & kv_types);

// Each context has up to three kinds of memory. Its full-attention pool is a group of blocks. Its sliding window and
// its recurrent state go into snapshots, together with the pool's last block if that is partly full.
class GGML_PAGED_CLASS_API LlamaState final : public SequenceState {
public:
    // `contexts` has the model's context, and then any draft model's. why_opaque must be null for them.
    explicit LlamaState(const std::vector<llama_context *> & contexts, DrafterState drafter = {});

    // Returns the full-attention pools, with the model's own first. The list is empty if the model has no such pool.
    std::vector<CellTables *> pools() const;

    // Returns an upper estimate of a snapshot's size.
    int64_t max_size() const;

    // The pool of a sliding window may be too small for each sequence to have a window of its own. It then relies on
    // sequences that share blocks also sharing their windows. This says why they would not, or returns null.
    // `copies_state` says that something else saves and restores recurrent state, as llama-server does for drafts.
    const char * why_windows_may_not_fit(bool copies_state) const;

    bool is_required() const override;
    std::string id() const override;
    size_t size(int32_t sequence) const override;
    bool read(int32_t sequence, char * to) const override;
    bool write(int32_t sequence, int32_t length, const std::string & snapshot) override;
    bool can_resume(int32_t sequence, const Prefix & prefix, int32_t length) const override;
    bool fork(int32_t parent, int32_t child, int32_t length) override;
    bool truncate(int32_t sequence, const Prefix & prefix, int32_t length) override;
    void release(int32_t sequence) override;

    // Returns the draft_model_id of a pool's context.
    std::string id_of(const CellTables & pool) const;

private:
    // A pointer is null if the context has no memory of that kind.
    struct Memory {
        llama_context * context;
        CellTables * full;
        CellTables * window;
        llama_memory_recurrent * recurrent;
    };

    static std::string id_of(const Memory & memory);
    int32_t length(int32_t sequence) const;
    void save(int32_t sequence, SnapshotWriter & out) const;
    int32_t position_after(int32_t sequence, int32_t length) const;
    bool has_window_for(const CellTables & window, int32_t sequence, int32_t position) const;

    std::vector<Memory> memories_;
    DrafterState drafter_;
};

} // namespace ggml_paged
