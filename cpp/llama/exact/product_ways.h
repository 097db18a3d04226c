// Ways to compute one of ggml's matrix products. Left to itself, ggml picks a kernel by the number of rows, and its
// kernels round differently.
#pragma once

#include <ggml-backend.h>

#include <memory>
#include <vector>

namespace ggml_paged {

enum class Way : uint8_t {
    as_it_is,
    our_kernel, // for weights in floats
    in_fours,   // rows are padded, so that repacked weights never take the kernel for one row
    by_rows,    // each row is a matrix of its own
    reference,  // ggml's use_ref, for this node alone
};

const char * name_of(Way way);

// Those that could serve the node, the fastest first. The last needs no trial.
std::vector<Way> ways_for(const ggml_tensor & node);

// Where padded rows are multiplied. Only one node uses it at a time.
class PaddingRoom {
public:
    void reserve(size_t floats);
    float * data() const { return floats_.get(); }

private:
    std::unique_ptr<float[]> floats_;
    size_t size_ = 0;
};

// Tags the node, so that ggml-cpu computes it that way. `room` must outlive it.
void hold_to(Way way, ggml_tensor & node, PaddingRoom & room);

// Null for what the graph computes.
ggml_backend_buffer_t buffer_of(const ggml_tensor & weights);

} // namespace ggml_paged
