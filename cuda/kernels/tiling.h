// Defines how the tensor-core kernel divides a task among the warps of a thread block, and lays out its shared memory.
#pragma once

#include "cuda/kernels/elements.h"

namespace ggml_paged::gpu::tensor {

// One mma instruction (device.h) has these sizes.
constexpr int mma_rows = 16;
constexpr int mma_columns = 8;
constexpr int mma_depth = 16;

// A chunk is eight 16-bit values: what one cp.async moves, and one row of load_matrices.
constexpr int chunk_values = 8;
constexpr int chunk_bytes = 16;

// A row of a wgmma panel (device.h) has this many values. A wgmma's result has as many rows and as many columns.
constexpr int panel_values = 64;
constexpr int panel_chunks = panel_values / chunk_values;
constexpr int panel_pitch = 2 * panel_values;

// Every GPU from sm_80 on allows a thread block this much shared memory. At head size 128 a block takes 76 KiB, so two
// fit an SM of an A100.
constexpr int max_shared_bytes = 99 << 10;

// An SM of sm_86, sm_89 or sm_120 has only 100 KiB of shared memory, of which CUDA keeps 1 KiB for each thread block.
// Compact tiles let two blocks fit. At head size 256 no tile is small enough, because q alone takes 33 KiB.
constexpr bool has_small_sms(int architecture) {
    return architecture == 86 || architecture == 89 || architecture / 10 == 12;
}

constexpr bool has_compact_tiles(int dim) {
    return dim <= 128;
}

// This larger limit applies where the kernel may use wgmma. At head size 128 a thread block then takes 99 KiB, so two
// fit an SM of an H100.
constexpr int max_wgmma_shared_bytes = 116 << 10;

enum class TaskKind : uint8_t {
    // The task has too few rows to divide among the warps, so each warp takes every fourth tile of keys. The thread
    // block needs no barrier between the first tile and the last.
    decode,
    // Each warp has rows of its own, and all the warps work on the same tile of keys.
    prefill,
    // The task is divided as in `prefill`, but on Hopper, where the four warps multiply as one warp group.
    prefill_wgmma,
};

struct Thread {
    int warp;
    int lane;
};

// Call this anew for each task, or the compiler keeps the shared-memory addresses of both decode and prefill in
// registers throughout. The shuffle shows the compiler that a branch on the warp's index does not diverge.
GGML_PAGED_DEVICE Thread this_thread() {
    const unsigned index = opaque(thread_index());
    return {shuffle(static_cast<int>(index / warp_lanes), 0), static_cast<int>(index % warp_lanes)};
}

// Holds the tile sizes and shared memory offsets for one kind of task. Smaller heads are padded with zeros to `Dim`.
template <int Dim, TaskKind Kind, bool Compact = false>
struct Tiling {
    static constexpr int dim = Dim;
    static constexpr bool is_prefill = Kind != TaskKind::decode;
    static constexpr bool uses_wgmma = Kind == TaskKind::prefill_wgmma;
    static constexpr int q_warps = is_prefill ? block_warps : 1; // warps that divide the rows
    static constexpr int kv_warps = block_warps / q_warps;       // warps that divide the keys, with a pipeline each
    static constexpr int rows = is_prefill ? task_rows(Dim) : mma_rows;
    static constexpr int warp_row_tiles = rows / q_warps / mma_rows;

    // Larger heads get fewer keys without wgmma, because at size 128 the scores of 64 keys spill registers on sm_103.
    static constexpr int prefill_keys = Dim == 64 || uses_wgmma ? 64 : (Compact ? 16 : 32);
    static constexpr int keys = is_prefill ? prefill_keys : (Dim == 64 ? 32 : 16); // in a tile
    static constexpr int warp_keys = keys / q_warps; // keys of a tile that each warp loads

    // A stage is a K buffer and a V buffer. All buffers but the one in use are being filled. A decode warp at head size
    // 128 thus has 12 KiB of loads in flight, or 4 KiB if compact; about 2 KiB hide the memory's latency.
    static constexpr int stages = Kind == TaskKind::prefill || Dim == 256 || Compact ? 1 : 2;

    // A row of 16-bit values takes this many bytes. The extra chunk avoids bank conflicts in load_matrices.
    static constexpr int pitch = 2 * Dim + (uses_wgmma ? 0 : chunk_bytes);

    // Returns the byte offset of a chunk in a tile of 16-bit values. For wgmma, a tile is a series of panels.
    static constexpr int chunk_at(int tile_rows, unsigned row, unsigned chunk) {
        return static_cast<int>(uses_wgmma ? (chunk / panel_chunks * tile_rows + row) * panel_pitch +
                                                 (chunk % panel_chunks ^ row % 8) * chunk_bytes
                                           : row * pitch + chunk * chunk_bytes);
    }

    static constexpr int aligned(int bytes) { return uses_wgmma ? (bytes + 1023) & ~1023 : bytes; }

    // When a decode task's warps merge, each row takes this many bytes: its values, and then its SoftmaxStats.
    static constexpr int exchange_pitch = (Dim + 8) * static_cast<int>(sizeof(float));

    // Shared memory holds the task's Row structs, then q, and then the buffers of each pipeline.
    static constexpr int q_at = aligned(rows * static_cast<int>(sizeof(Row)));
    static constexpr int pipelines_at = q_at + rows * pitch;

    static constexpr int buffer_bytes(const KvRows & kv) {
        return is_q8_0_or_q4_0(kv) ? aligned(keys * kv.head_bytes) : keys * pitch;
    }
    static constexpr int stage_bytes(const Arguments & a) { return buffer_bytes(a.k) + buffer_bytes(a.v); }

    // A pipeline holds its stages, and then the tile into which it dequantises a buffer.
    static constexpr int pipeline_bytes(const Arguments & a) {
        return stages * stage_bytes(a) + (is_q8_0_or_q4_0(a.k) || is_q8_0_or_q4_0(a.v) ? keys * pitch : 0);
    }

    static constexpr int shared_bytes(const Arguments & a) {
        return pipelines_at + kv_warps * std::max(pipeline_bytes(a), is_prefill ? 0 : rows * exchange_pitch);
    }

    static constexpr int kv_warp(Thread thread) { return is_prefill ? 0 : thread.warp; }
    static constexpr int q_warp(Thread thread) { return is_prefill ? thread.warp : 0; }
};

} // namespace ggml_paged::gpu::tensor
