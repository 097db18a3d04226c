// Lets a recurrent state take draft tokens with no copy of the state for each of them.
//
// The fused ops compute a draft's results on a scratch tile, and leave the state as it was before the drafts. They copy
// the drafts' inputs here, which are about a thirtieth of a state each. Once it is known how many drafts were right,
// the same ops run again on those inputs alone. That gives the bits that the state would have had without drafts.
#pragma once

#include "cpp/common/buffer.h"
#include "cpp/common/export.h"
#include "cpp/fused/kernel.h"

#include <ggml.h>

#include <array>
#include <vector>

namespace ggml_paged {

// Describes a fused op that updates a recurrent state.
struct RecurrentOp {
    // A source that has values for each token, along this dimension.
    struct Input {
        int source;
        int dimension;
    };

    ggml_custom_op_t compute;
    std::vector<Input> inputs; // The first has as many values as the op's result.
};

class GGML_PAGED_CLASS_API DraftJournal {
public:
    // A copy of a node and of its sources. The inputs and the result lie in the journal's own memory.
    struct Entry {
        const RecurrentOp * op;
        ggml_tensor node;
        std::array<ggml_tensor, GGML_MAX_SRC> sources;
        int32_t row; // A table of states may point here.
    };

    // Call these as a graph is built. The node updates `state_floats` of each sequence's state.
    void start_graph() { ops_ = state_floats_ = token_floats_ = 0; }
    void add_op(const RecurrentOp & op, const ggml_tensor & node, int64_t state_floats);

    // Drafts are safe only if this is all of a sequence's state.
    int64_t state_floats() const { return state_floats_; }

    // Says that the next graph has one sequence, whose last `drafts` tokens are drafts. With 0 it has no drafts.
    void expect(int32_t drafts);
    int32_t expected() const { return drafts_; }

    // Returns how many of a node's tokens are drafts. That is 0 if the batch is not what was expected.
    int64_t drafts_among(int64_t tokens, int64_t sequences) const {
        return sequences == 1 && tokens > drafts_ ? drafts_ : 0;
    }

    // One thread calls this for each node with drafts. The op must then point the copy at the state that it has left.
    Entry * record(const RecurrentOp & op, const ggml_tensor & node);

    // True if each op of the graph has recorded the expected drafts.
    bool is_complete() const { return drafts_ > 0 && records_ == ops_; }

    // Applies the first `accepted` drafts to the state, and expects no more. The journal must be complete.
    void accept(int32_t accepted, const FusedKernels & kernels, int32_t threads);

private:
    int64_t ops_ = 0;
    int64_t state_floats_ = 0;
    int64_t token_floats_ = 0;

    int32_t drafts_ = 0;
    int64_t records_ = 0;
    std::vector<Entry> entries_;
    FloatBuffer values_;
    float * unused_ = nullptr;
    float * end_ = nullptr;
};

} // namespace ggml_paged
