// Copies and cuts back sequences through llama.cpp's public API alone, and so serves a memory of any kind.
#pragma once

#include "cpp/llama/memory/llama_state.h"

#include <llama.h>

namespace ggml_paged {

// True if a state whose llama_memory_seq_pos_min is `first` has everything that the token at position `next` needs.
bool can_resume(const llama_model & model, llama_pos first, llama_pos next);

class GGML_PAGED_CLASS_API OpaqueState final : public SequenceState {
public:
    // A snapshot has all of a sequence, or only the sliding window and the recurrent state, which cannot be cut back.
    enum class Part : uint8_t { whole, state };

    // `contexts` has the model's context, and then any draft model's.
    OpaqueState(std::vector<llama_context *> contexts, Part part, DrafterState drafter = {})
        : contexts_(std::move(contexts)), part_(part), drafter_(std::move(drafter)) {}

    // Returns an estimate of the size of Part::state.
    int64_t max_size() const;

    bool is_required() const override;
    std::string id() const override;
    size_t size(int32_t sequence) const override;
    bool read(int32_t sequence, char * to) const override;
    bool write(int32_t sequence, int32_t length, const std::string & snapshot) override;
    bool can_resume(int32_t sequence, const Prefix & prefix, int32_t length) const override;
    bool truncate(int32_t sequence, const Prefix & prefix, int32_t length) override;
    void release(int32_t sequence) override;

private:
    llama_state_seq_flags flags() const { return part_ == Part::whole ? 0 : LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY; }
    void save(int32_t sequence, SnapshotWriter & out) const;

    std::vector<llama_context *> contexts_;
    Part part_;
    DrafterState drafter_;
};

// Makes the index keep whole sequences of these contexts, in `sequence_bytes` of host memory, and their state in
// `state_bytes`. Set the index's swap first, if it has a store.
GGML_PAGED_API void keep_whole_sequences(PrefixCache & index, const std::vector<llama_context *> & contexts,
                                         int64_t sequence_bytes, int64_t state_bytes,
                                         const DrafterState & drafter = {});

} // namespace ggml_paged
