// Holds the kernels that only move bytes: copy-on-write and swap of KV blocks, and the benchmark's read of memory.
#pragma once

#include "cuda/kernels/common.h"

namespace ggml_paged::gpu::memory {

using Bytes16 = Vector<uint32_t, 4>;

constexpr int threads = 256;

template <typename Unit>
GGML_PAGED_DEVICE void copy_units(char * to, const char * from, size_t bytes) {
    for (size_t at = thread_index() * sizeof(Unit); at < bytes; at += threads * sizeof(Unit)) {
        store(to + at, load<Unit>(from + at));
    }
}

// Each pair of a move and a tensor gets a thread block, so that one launch serves every layer.
static GGML_PAGED_KERNEL(threads, 1) void move_blocks(const Moves moves) {
    const Moves::Move move = moves.list[block_index() / moves.tensor_count];
    const PoolTensor tensor = moves.tensors[block_index() % moves.tensor_count];
    const auto address = [&](int block, bool on_host) {
        return (on_host ? tensor.host : tensor.data) + tensor.cell_bytes * moves.block_size * block;
    };
    char * to = address(move.to_block, moves.kind == Moves::Kind::to_host);
    const char * from = address(move.from_block, moves.kind == Moves::Kind::from_host);
    const size_t bytes = tensor.cell_bytes * move.tokens;

    const size_t low_bits = reinterpret_cast<size_t>(to) | reinterpret_cast<size_t>(from) | bytes;
    if (low_bits % sizeof(Bytes16) == 0) {
        copy_units<Bytes16>(to, from, bytes);
    } else if (low_bits % sizeof(uint32_t) == 0) {
        copy_units<uint32_t>(to, from, bytes);
    } else {
        copy_units<uint8_t>(to, from, bytes);
    }
}

struct Span {
    Bytes16 * data;
    size_t count;
};

constexpr int loads_at_once = 8;
constexpr size_t block_span = size_t{threads} * loads_at_once;

// Reads the whole span. The write almost never happens, and is there only so that the compiler keeps the loads.
static GGML_PAGED_KERNEL(threads, 1) void read_all(const Span span) {
    uint32_t folded = 0;
    GGML_PAGED_UNROLL
    for (size_t i = 0; i < loads_at_once; ++i) {
        const Bytes16 value =
            span.data[std::min(block_index() * block_span + i * threads + thread_index(), span.count - 1)];
        folded ^= value.at[0] ^ value.at[1] ^ value.at[2] ^ value.at[3];
    }
    if (folded == 0x9e3779b9) {
        span.data->at[0] = folded;
    }
}

} // namespace ggml_paged::gpu::memory
