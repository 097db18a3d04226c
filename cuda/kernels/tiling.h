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

// This larger limit applies where the kernel may use wgmma. At head size 128 a thread block then takes 99 KiB, so two
// fit an SM of an H100.
constexpr int max_wgmma_shared_bytes = 116 << 10;

enum class TaskKind : uint8_t {
    // The task has too few rows to divide among the warps, so each warp takes every fourth tile of keys. The thread
    // block needs no barrier between the first tile and the last.
    decode,
    // The task has up to 32 rows, as a few drafts make. Two warps divide the rows for each half of a tile of keys.
    drafts,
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

constexpr int drafts_rows = 2 * mma_rows;

// Holds the tile sizes and shared memory offsets for one kind of task. Smaller heads are padded with zeros to `Dim`.
//
// With `GeForce` (see is_geforce_class), two thread blocks fit an SM, of whose shared memory CUDA keeps 1 KiB for each.
// At head size 256 only one fits, because q alone takes 33 KiB.
template <int Dim, TaskKind Kind, bool GeForce = false>
struct Tiling {
    static constexpr int dim = Dim;
    static constexpr bool is_decode = Kind == TaskKind::decode;
    static constexpr bool uses_wgmma = Kind == TaskKind::prefill_wgmma;
    static constexpr bool is_prefill = Kind == TaskKind::prefill || uses_wgmma;
    static constexpr bool sums_tiles_in_f16 = is_prefill && GeForce;
    static constexpr bool has_q_in_registers = is_prefill && GeForce && Dim <= 128; // This makes room for 64 keys.

    // Only in a prefill task can a warp have no rows. At head size 256 on sm_120, the branch would spill registers.
    static constexpr bool skips_warps_without_rows = Kind == TaskKind::prefill && !(GeForce && Dim == 256);

    static constexpr int rows = is_prefill ? task_rows(Dim, GeForce) : (is_decode ? mma_rows : drafts_rows);
    static constexpr int q_warps = is_prefill ? block_warps : rows / mma_rows; // warps that divide the rows
    static constexpr int kv_warps = block_warps / q_warps;                     // warps that divide the keys
    static constexpr int pipeline_warps = is_decode ? 1 : block_warps;         // warps that load a tile together
    static constexpr int pipelines = block_warps / pipeline_warps;
    static constexpr int warp_row_tiles = rows / q_warps / mma_rows;

    // With 128 rows at head size 128, the scores of 64 keys spill registers on sm_103.
    static constexpr int prefill_keys = Dim == 64 || uses_wgmma || has_q_in_registers ? 64 : 32;
    static constexpr int scored_keys = is_prefill ? prefill_keys : (Dim == 64 ? 32 : 16); // by a warp, of a tile
    static constexpr int keys = scored_keys * kv_warps / pipelines;                       // in a tile
    static constexpr int loaded_keys = keys / pipeline_warps;                             // by a warp, of a tile

    // A stage is a K buffer and a V buffer. All buffers but the one in use are being filled. A decode warp at head size
    // 128 thus has 12 KiB of loads in flight, or 4 KiB on a GeForce; about 2 KiB hide the memory's latency.
    static constexpr bool is_short_of_memory = Kind == TaskKind::prefill || Dim == 256 || GeForce;
    static constexpr int stages = is_short_of_memory && Kind != TaskKind::drafts ? 1 : 2;

    // A row of 16-bit values takes this many bytes. The extra chunk avoids bank conflicts in load_matrices.
    static constexpr int pitch = 2 * Dim + (uses_wgmma ? 0 : chunk_bytes);

    // Returns the byte offset of a chunk in a tile of 16-bit values. For wgmma, a tile is a series of panels.
    static constexpr int chunk_at(int tile_rows, unsigned row, unsigned chunk) {
        return static_cast<int>(uses_wgmma ? (chunk / panel_chunks * tile_rows + row) * panel_pitch +
                                                 (chunk % panel_chunks ^ row % 8) * chunk_bytes
                                           : row * pitch + chunk * chunk_bytes);
    }

    static constexpr int aligned(int bytes) { return uses_wgmma ? (bytes + 1023) & ~1023 : bytes; }

    // When the warps that divide the keys merge, each row takes this many bytes: its values, and then its SoftmaxStats.
    static constexpr int exchange_pitch = (Dim + 8) * static_cast<int>(sizeof(float));

    // Shared memory holds the task's Row structs, then q, and then the buffers of each pipeline.
    static constexpr int q_at = aligned(rows * static_cast<int>(sizeof(Row)));
    static constexpr int pipelines_at = q_at + (has_q_in_registers ? 0 : rows * pitch);

    static constexpr int buffer_bytes(const KvRows & kv) {
        return is_q8_0_or_q4_0(kv) ? aligned(keys * kv.head_bytes) : keys * pitch;
    }
    static constexpr int stage_bytes(const Arguments & a) { return buffer_bytes(a.k) + buffer_bytes(a.v); }

    // A pipeline holds its stages, and then the tile into which it dequantises a buffer.
    static constexpr int pipeline_bytes(const Arguments & a) {
        return stages * stage_bytes(a) + (is_q8_0_or_q4_0(a.k) || is_q8_0_or_q4_0(a.v) ? keys * pitch : 0);
    }

    static constexpr int shared_bytes(const Arguments & a) {
        return pipelines_at +
               std::max(pipelines * pipeline_bytes(a), is_prefill ? 0 : kv_warps * rows * exchange_pitch);
    }

    static constexpr int kv_warp(Thread thread) { return share_of<kv_warps>(thread.warp / q_warps); }
    static constexpr int q_warp(Thread thread) { return share_of<q_warps>(thread.warp); }
    static constexpr int pipeline(Thread thread) { return share_of<pipelines>(thread.warp); }
    static constexpr int first_loaded_key(Thread thread) { return share_of<pipeline_warps>(thread.warp) * loaded_keys; }
    static constexpr int first_scored_key(Thread thread) { return is_decode ? 0 : kv_warp(thread) * scored_keys; }

private:
    // Returns `index % Shares` for an index under `block_warps`, in a form that takes no register if it is trivial.
    template <int Shares>
    static constexpr int share_of(int index) {
        return Shares == block_warps ? index : index & (Shares - 1);
    }
};

} // namespace ggml_paged::gpu::tensor
