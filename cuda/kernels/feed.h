// Brings a team's K and V into shared memory ahead of their use, as tiles of 16-bit values.
#pragma once

#include "cuda/kernels/tiling.h"

namespace ggml_paged::gpu::tensor {

template <typename T>
class Feed {
public:
    static constexpr int key_step = T::teams * T::keys;

    GGML_PAGED_DEVICE Feed(const Arguments & a, const Task & task, Thread thread)
        : a_(a), task_(task), thread_(thread), kv_head_(block_kv_head(a.grid)),
          memory_(shared_memory() + T::teams_at + T::team(thread_) * T::team_bytes(a)) {
        GGML_PAGED_UNROLL
        for (int tile = 0; tile < T::stages; ++tile) {
            request(a.k, tile, k_buffer(tile));
            if (tile + 1 < T::stages) {
                request(a.v, tile, v_buffer(tile));
            }
        }
    }

    GGML_PAGED_DEVICE int first_key(int tile) const {
        return task_.key_begin + T::team(thread_) * T::keys + tile * key_step;
    }

    // Call these in turn, tile after tile. Each ends the use of what the other returned, and starts to refill that.
    GGML_PAGED_DEVICE const char * keys(int tile) const {
        await();
        request(a_.v, tile + T::stages - 1, v_buffer(tile + T::stages - 1));
        return as_16_bit(a_.k, k_buffer(tile));
    }

    GGML_PAGED_DEVICE const char * values(int tile) const {
        await();
        request(a_.k, tile + T::stages, k_buffer(tile));
        return as_16_bit(a_.v, v_buffer(tile));
    }

private:
    static constexpr int row_chunks = T::dim / chunk_values;
    static constexpr int rows_at_once = warp_lanes / row_chunks;

    GGML_PAGED_DEVICE int own_first_row() const { return T::warp_in_team(thread_) * T::warp_keys; }

    GGML_PAGED_DEVICE char * k_buffer(int tile) const {
        return memory_ + (tile & (T::stages - 1)) * T::stage_bytes(a_);
    }
    GGML_PAGED_DEVICE char * v_buffer(int tile) const { return k_buffer(tile) + T::buffer_bytes(a_.k); }

    GGML_PAGED_DEVICE void await() const {
        wait_for_copies<2 * T::stages - 2>();
        barrier<T::team_warps>();
    }

    // Past the last tile the group is empty, which keeps the count that await relies on.
    GGML_PAGED_DEVICE void request(const Rows & kv, int tile, char * buffer) const {
        if (first_key(tile) < task_.key_end) {
            const int key = first_key(tile) + own_first_row() + thread_.lane % T::warp_keys;
            const int slot = find_key(a_.tables, task_, key).slot;
            if (!is_quantised(kv)) {
                copy_16_bit(kv, slot, buffer);
            } else if (const size_t low_bits = alignment_bits(kv); low_bits % 16 == 0) {
                copy_quantised<16>(kv, slot, buffer);
            } else if (low_bits % 8 == 0) {
                copy_quantised<8>(kv, slot, buffer);
            } else {
                copy_quantised<4>(kv, slot, buffer);
            }
        }
        commit_copies();
    }

    static GGML_PAGED_DEVICE size_t alignment_bits(const Rows & kv) {
        return reinterpret_cast<size_t>(kv.data) | kv.head_stride | kv.slot_stride | static_cast<size_t>(kv.head_bytes);
    }

    GGML_PAGED_DEVICE const char * head_in(const Rows & kv, int slot) const {
        return kv.data + kv_head_ * kv.head_stride + int64_t{slot} * static_cast<int32_t>(kv.slot_stride);
    }

    // Lane i passes the slot of the warp's row i. Eight lanes copy a row, a cache line at a time.
    GGML_PAGED_DEVICE void copy_16_bit(const Rows & kv, int own_slot, char * buffer) const {
        constexpr int row_lanes = 8;
        const int offset = thread_.lane % row_lanes * chunk_bytes;
        char * to = buffer + (own_first_row() + thread_.lane / row_lanes) * T::pitch + offset;
        GGML_PAGED_UNROLL
        for (int row = 0; row < T::warp_keys; row += warp_lanes / row_lanes) {
            const int slot = shuffle(own_slot, row + thread_.lane / row_lanes);
            const char * from = head_in(kv, slot) + offset;
            GGML_PAGED_UNROLL
            for (int line = 0; line < 2 * T::dim; line += row_lanes * chunk_bytes) {
                copy_async<chunk_bytes>(to + row * T::pitch + line, from + line,
                                        slot >= 0 && offset + line < kv.head_bytes);
            }
        }
    }

    // As stored, row against row. Zeros are a row of scale 0.
    template <int Bytes>
    GGML_PAGED_DEVICE void copy_quantised(const Rows & kv, int own_slot, char * buffer) const {
        const unsigned lane = anew(thread_.lane);
        const int bytes = T::warp_keys * kv.head_bytes;
        const float rows_per_byte = reciprocal(static_cast<float>(kv.head_bytes));
        GGML_PAGED_ROLLED
        for (int first = 0; first < bytes; first += warp_lanes * Bytes) {
            const int at = first + lane * Bytes;
            // at / head_bytes. From the middle of the piece, the quotient is far enough from a whole number.
            const auto row = static_cast<int>((static_cast<float>(at) + Bytes / 2.0F) * rows_per_byte);
            const int slot = shuffle(own_slot, row % warp_lanes);
            if (at < bytes) {
                copy_async<Bytes>(buffer + own_first_row() * kv.head_bytes + at,
                                  head_in(kv, slot) + (at - row * kv.head_bytes), slot >= 0);
            }
        }
    }

    GGML_PAGED_DEVICE const char * as_16_bit(const Rows & kv, const char * buffer) const {
        if (!is_quantised(kv)) {
            return buffer;
        }
        char * tile = memory_ + T::stages * T::stage_bytes(a_);
        const unsigned lane = anew(thread_.lane);
        const int chunk = lane % row_chunks;
        GGML_PAGED_UNROLL_TWICE
        for (int first = 0; first < T::warp_keys; first += rows_at_once) {
            const int row = own_first_row() + first + lane / row_chunks;
            store(tile + row * T::pitch + chunk * chunk_bytes,
                  chunk * chunk_values < kv.dim ? expand(kv.type, buffer + row * kv.head_bytes, chunk) : Chunk{});
        }
        barrier<T::team_warps>();
        return tile;
    }

    using Chunk = Vector<uint32_t, 4>;

    // A byte b under the byte 0x64 is the f16 1024 + b, so levels become f16 with no conversion.
    static GGML_PAGED_DEVICE Chunk expand(Type type, const char * head, int chunk) {
        constexpr int group_chunks = group_values / chunk_values;
        const bool whole_bytes = type == Type::q8_0;
        const int group = chunk / group_chunks * (whole_bytes ? group_bytes(Type::q8_0) : group_bytes(Type::q4_0));
        const int within = chunk % group_chunks;
        const int levels = group + 2 + (whole_bytes ? within : within % 2) * chunk_values;
        const int shift = whole_bytes ? 0 : within / 2 * 4;
        const uint32_t mask = whole_bytes ? 0xffffffff : 0x0f0f0f0f;
        const uint32_t signs = whole_bytes ? 0x80808080 : 0;
        const uint32_t bias = whole_bytes ? 0x64806480 : 0x64086408; // 1024 + 128, or 1024 + 8
        const uint32_t scale = load<uint16_t>(head + group) * 0x10001U;

        // Every other group's levels start in the middle of a word.
        const bool straddles = levels % 4 != 0;
        const uint32_t * words = &load<uint32_t>(head + levels / 4 * 4);
        const uint32_t stored[] = {words[0], words[1], words[straddles ? 2 : 1]};
        Chunk values;
        GGML_PAGED_UNROLL
        for (int i = 0; i < 2; ++i) {
            const uint32_t four =
                (pick_bytes(stored[i], stored[i + 1], straddles ? 0x5432 : 0x3210) >> shift & mask) ^ signs;
            values.at[2 * i] = unbias_and_scale(pick_bytes(four, 0x64, 0x4140), bias, scale);
            values.at[2 * i + 1] = unbias_and_scale(pick_bytes(four, 0x64, 0x4342), bias, scale);
        }
        return values;
    }

    const Arguments & a_;
    const Task & task_;
    Thread thread_;
    int kv_head_;
    char * memory_;
};

} // namespace ggml_paged::gpu::tensor
