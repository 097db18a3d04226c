// How the tensor-core kernel cuts a task, and lays out its shared memory.
//
// A team of warps walks keys together. In a wide task it is the block, and each warp has rows of its own. A narrow task
// has too few rows to share out, so each warp is a team that takes every fourth tile of keys, with no block-wide
// barrier until the end. A grouped task is a wide one on Hopper, whose four warps also multiply as one.
#pragma once

#include "cuda/kernels/elements.h"

namespace ggml_paged::gpu::tensor {

// The sides of one multiply_add.
constexpr int mma_rows = 16;
constexpr int mma_columns = 8;
constexpr int mma_depth = 16;

// Eight 16-bit values: one copy, and one row of load_matrices.
constexpr int chunk_values = 8;
constexpr int chunk_bytes = 16;

// The rows of a panel, and the sides of one group_multiply.
constexpr int panel_values = 64;
constexpr int panel_chunks = panel_values / chunk_values;
constexpr int panel_pitch = 2 * panel_values;

// What every card from sm_80 on allows. At head size 128 a block takes 76 KiB, so two fit an A100.
constexpr int most_shared_bytes = 99 << 10;

// At head size 128 a grouped task takes 99 KiB, so two fit an H100.
constexpr int most_grouped_bytes = 116 << 10;

enum class MatmulStrategy : uint8_t { narrow, wide, grouped };

constexpr bool is_quantised(const Rows & rows) {
    return rows.type == Type::q8_0 || rows.type == Type::q4_0;
}

struct Thread {
    int warp;
    int lane;
};

// Take it once a task, or the compiler keeps the addresses of both kinds of task in registers throughout. The shuffle
// shows it that a branch on the warp does not diverge.
GGML_PAGED_DEVICE Thread this_thread() {
    const unsigned index = anew(thread_index());
    return {shuffle(static_cast<int>(index / warp_lanes), 0), static_cast<int>(index % warp_lanes)};
}

// Smaller heads are padded with zeros to `Dim`.
template <int Dim, MatmulStrategy Kind>
struct Tiling {
    static constexpr int dim = Dim;
    static constexpr bool wide = Kind != MatmulStrategy::narrow;
    static constexpr bool grouped = Kind == MatmulStrategy::grouped;
    static constexpr int team_warps = wide ? block_warps : 1;
    static constexpr int teams = block_warps / team_warps;
    static constexpr int rows = wide ? task_rows(Dim) : mma_rows;
    static constexpr int warp_row_tiles = rows / team_warps / mma_rows;
    static constexpr int keys = wide ? (Dim == 256 && !grouped ? 32 : 64) : (Dim == 64 ? 32 : 16);
    static constexpr int warp_keys = keys / team_warps; // that each warp loads

    // Pairs of a K and a V buffer. All but the buffer in use are being filled: 12 KiB a warp in a narrow task at head
    // size 128, where hiding the memory's latency takes about 2.
    static constexpr int stages = Kind == MatmulStrategy::wide || Dim == 256 ? 1 : 2;

    // Of a row of 16-bit values. The spare chunk spreads load_matrices over the banks.
    static constexpr int pitch = 2 * Dim + (grouped ? 0 : chunk_bytes);

    // In a tile of 16-bit values, which for a grouped task is panel after panel.
    static constexpr int chunk_at(int tile_rows, unsigned row, unsigned chunk) {
        return static_cast<int>(grouped ? (chunk / panel_chunks * tile_rows + row) * panel_pitch +
                                              (chunk % panel_chunks ^ row % 8) * chunk_bytes
                                        : row * pitch + chunk * chunk_bytes);
    }

    static constexpr int aligned(int bytes) { return grouped ? (bytes + 1023) & ~1023 : bytes; }

    // A narrow task's warps leave each row here for the join: its values, and then its Weight.
    static constexpr int exchange_pitch = (Dim + 8) * static_cast<int>(sizeof(float));

    // The Row of each row comes first, then q, then each team's buffers.
    static constexpr int q_at = aligned(rows * static_cast<int>(sizeof(Row)));
    static constexpr int teams_at = q_at + rows * pitch;

    static constexpr int buffer_bytes(const Rows & kv) {
        return is_quantised(kv) ? aligned(keys * kv.head_bytes) : keys * pitch;
    }
    static constexpr int stage_bytes(const Arguments & a) { return buffer_bytes(a.k) + buffer_bytes(a.v); }

    // After the stages comes the tile to which quantised buffers are expanded.
    static constexpr int team_bytes(const Arguments & a) {
        return stages * stage_bytes(a) + (is_quantised(a.k) || is_quantised(a.v) ? keys * pitch : 0);
    }

    static constexpr int shared_bytes(const Arguments & a) {
        return teams_at + teams * std::max(team_bytes(a), wide ? 0 : rows * exchange_pitch);
    }

    static constexpr int team(Thread thread) { return wide ? 0 : thread.warp; }
    static constexpr int warp_in_team(Thread thread) { return wide ? thread.warp : 0; }
};

} // namespace ggml_paged::gpu::tensor
