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

// Each context has up to three kinds of memory. Its full-attention pool is a group of blocks. Its sliding window and
// its recurrent state go into snapshots, together with the pool's last block if that is partly full.
class GGML_PAGED_CLASS_API LlamaState final : public SequenceState {
public:
    // The owner of the contexts may keep something of its own with each snapshot.
    struct Extra {
        std::function<std::string(int32_t sequence)> read;
        std::function<void(int32_t sequence, int32_t length, const std::string & bytes)> write;
    };

    // Returns why the context's memory cannot go through the prefix index, or null if it can.
    static const char * why_not_indexed(const llama_context & context);

    // `contexts` has the model's context, and then any draft model's. why_not_indexed must be null for each.
    explicit LlamaState(const std::vector<llama_context *> & contexts, Extra extra = {});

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
    int32_t length(int32_t sequence) const override;
    size_t size(int32_t sequence) const override;
    bool read(int32_t sequence, char * to) const override;
    bool write(int32_t sequence, int32_t length, const std::string & snapshot) override;
    bool can_resume(int32_t sequence, int32_t length) const override;
    bool fork(int32_t parent, int32_t child, int32_t length) override;
    void truncate(int32_t sequence, int32_t length) override;

    // Names a pool's model and KV types. That is enough for a draft model, whose KV changes no answer.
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
    void save(int32_t sequence, SnapshotWriter & out) const;
    int32_t position_after(int32_t sequence, int32_t length) const;
    bool has_window_for(const CellTables & window, int32_t sequence, int32_t position) const;

    std::vector<Memory> memories_;
    Extra extra_;
};

} // namespace ggml_paged
