// Brings a team's K and V into shared memory ahead of their use, as tiles of 16-bit values.
#pragma once

#include "cuda/kernels/expand.h"

namespace ggml_paged::gpu::tensor {

template <typename T>
class Feed {
public:
    static constexpr int key_step = T::teams * T::keys;

    // Reads only the tables, so the kernel before may still be writing the cache.
    GGML_PAGED_DEVICE Feed(const Arguments & a, const Task & task, Thread thread)
        : a_(a), task_(task), thread_(thread), kv_head_(block_kv_head(a.grid)),
          memory_(shared_memory() + T::teams_at + T::team(thread_) * T::team_bytes(a)) {
        GGML_PAGED_UNROLL
        for (int tile = 0; tile < T::stages; ++tile) {
            slots_[tile] = find_page(a.tables, task, own_key(tile));
        }
        next_page_ = find_page(a.tables, task, own_key(T::stages));
        GGML_PAGED_UNROLL
        for (int tile = 0; tile < T::stages; ++tile) {
            slots_[tile] = slot_in_page(a.tables, task, own_key(tile), slots_[tile]);
            prefetch_row(a.k, slots_[tile]);
            prefetch_row(a.v, slots_[tile]);
        }
    }

    GGML_PAGED_DEVICE void start() const {
        GGML_PAGED_UNROLL
        for (int tile = 0; tile < T::stages; ++tile) {
            request(a_.k, tile, slots_[tile], k_buffer(tile));
            if (tile + 1 < T::stages) {
                request(a_.v, tile, slots_[tile], v_buffer(tile));
            }
        }
    }

    GGML_PAGED_DEVICE int first_key(int tile) const {
        return task_.key_begin + T::team(thread_) * T::keys + tile * key_step;
    }

    // Call these in turn, tile after tile. Each ends the use of what the other returned, and starts to refill that.
    GGML_PAGED_DEVICE const char * keys(int tile) const {
        await();
        request(a_.v, tile + T::stages - 1, slots_[T::stages - 1], v_buffer(tile + T::stages - 1));
        return as_16_bit(a_.k, k_buffer(tile));
    }

    GGML_PAGED_DEVICE const char * values(int tile) {
        await();
        const int slot = slots_[T::stages - 1] = slot_in_page(a_.tables, task_, own_key(tile + T::stages), next_page_);
        next_page_ = find_page(a_.tables, task_, own_key(tile + T::stages + 1));
        request(a_.k, tile + T::stages, slot, k_buffer(tile));
        return as_16_bit(a_.v, v_buffer(tile));
    }

private:
    // So many lanes copy a row together.
    static constexpr int row_lanes = 8;
    static constexpr int line_bytes = row_lanes * chunk_bytes;

    GGML_PAGED_DEVICE int own_first_row() const { return T::warp_in_team(thread_) * T::warp_keys; }

    // Lane i looks up the warp's row i.
    GGML_PAGED_DEVICE int own_key(int tile) const {
        return first_key(tile) + own_first_row() + thread_.lane % T::warp_keys;
    }

    GGML_PAGED_DEVICE char * k_buffer(int tile) const {
        return memory_ + (tile & (T::stages - 1)) * T::stage_bytes(a_);
    }
    GGML_PAGED_DEVICE char * v_buffer(int tile) const { return k_buffer(tile) + T::buffer_bytes(a_.k); }

    static GGML_PAGED_DEVICE void share_with_team() {
        if constexpr (T::grouped) {
            publish_panels();
        }
        barrier<T::team_warps>();
    }

    static GGML_PAGED_DEVICE void await() {
        wait_for_copies<2 * T::stages - 2>();
        share_with_team();
    }

    GGML_PAGED_DEVICE void prefetch_row(const Rows & kv, int slot) const {
        GGML_PAGED_ROLLED
        for (int at = thread_.lane / T::warp_keys * line_bytes; slot >= 0 && at < kv.head_bytes;
             at += warp_lanes / T::warp_keys * line_bytes) {
            prefetch(head_in(kv, slot) + at);
        }
    }

    // Past the last tile the group is empty, which keeps the count that await relies on.
    GGML_PAGED_DEVICE void request(const Rows & kv, int tile, int slot, char * buffer) const {
        if (first_key(tile) < task_.key_end) {
            if (!is_quantised(kv)) {
                copy_16_bit(kv, slot, buffer);
            } else if (alignment_bits(kv) % 8 == 0) {
                copy_quantised<8>(kv, slot, buffer);
            } else {
                copy_quantised<4>(kv, slot, buffer);
            }
        }
        commit_copies();
    }

    static GGML_PAGED_DEVICE size_t alignment_bits(const Rows & kv) {
        return reinterpret_cast<size_t>(kv.data) | kv.head_stride | kv.cell_stride | static_cast<size_t>(kv.head_bytes);
    }

    GGML_PAGED_DEVICE const char * head_in(const Rows & kv, int slot) const {
        return kv.data + kv_head_ * kv.head_stride + int64_t{slot} * static_cast<int32_t>(kv.cell_stride);
    }

    GGML_PAGED_DEVICE void copy_16_bit(const Rows & kv, int own_slot, char * buffer) const {
        const int chunk = thread_.lane % row_lanes;
        GGML_PAGED_UNROLL
        for (int first = 0; first < T::warp_keys; first += warp_lanes / row_lanes) {
            const int slot = shuffle(own_slot, first + thread_.lane / row_lanes);
            const char * from = head_in(kv, slot) + chunk * chunk_bytes;
            char * to = buffer + T::chunk_at(T::keys, own_first_row() + first % 8 + thread_.lane / row_lanes, chunk);
            GGML_PAGED_UNROLL
            for (int line = 0; line < 2 * T::dim; line += line_bytes) {
                copy_async<chunk_bytes>(to + T::chunk_at(T::keys, first / 8 * 8, line / chunk_bytes), from + line,
                                        slot >= 0 && chunk * chunk_bytes + line < kv.head_bytes);
            }
        }
    }

    // As stored, row against row. Zeros are a row of scale 0.
    template <int Bytes>
    GGML_PAGED_DEVICE void copy_quantised(const Rows & kv, int own_slot, char * buffer) const {
        constexpr int most_bytes = T::dim / group_values * group_bytes(Type::q8_0);
        const unsigned lane = anew(thread_.lane);
        const int offset = lane % row_lanes * Bytes;
        GGML_PAGED_UNROLL
        for (int first = 0; first < T::warp_keys; first += warp_lanes / row_lanes) {
            const int row = first + lane / row_lanes;
            const int slot = shuffle(own_slot, row);
            const char * from = head_in(kv, slot) + offset;
            char * to = buffer + (own_first_row() + row) * kv.head_bytes + offset;
            GGML_PAGED_UNROLL
            for (int at = 0; at < most_bytes; at += row_lanes * Bytes) {
                if (offset + at < kv.head_bytes) {
                    copy_async<Bytes>(to + at, from + at, slot >= 0);
                }
            }
        }
    }

    GGML_PAGED_DEVICE const char * as_16_bit(const Rows & kv, const char * buffer) const {
        if (!is_quantised(kv)) {
            return buffer;
        }
        char * tile = memory_ + T::stages * T::stage_bytes(a_);
        if (kv.type == Type::q8_0) {
            expand<Type::q8_0>(kv, buffer, tile);
        } else {
            expand<Type::q4_0>(kv, buffer, tile);
        }
        share_with_team();
        return tile;
    }

    // Neighbouring lanes take neighbouring rows, which spreads their loads and their stores over the banks.
    template <Type Stored>
    GGML_PAGED_DEVICE void expand(const Rows & kv, const char * buffer, char * tile) const {
        const unsigned lane = anew(thread_.lane);
        const int row = own_first_row() + lane % T::warp_keys;
        GGML_PAGED_ROLLED
        for (int pair = lane / T::warp_keys; pair < T::dim / panel_values; pair += warp_lanes / T::warp_keys) {
            // Padding repeats the row's first values, which is harmless: q's is zero, and the result's is dropped.
            const int offset = pair * panel_values < kv.dim ? pair * GroupPair<Stored>::bytes : 0;
            const GroupPair<Stored> stored(buffer + row * kv.head_bytes + offset);
            GGML_PAGED_UNROLL
            for (int chunk = 0; chunk < panel_chunks; ++chunk) {
                store(tile + T::chunk_at(T::keys, 0, pair * panel_chunks) + T::chunk_at(T::keys, row, chunk),
                      stored.chunk(chunk));
            }
        }
    }

    const Arguments & a_;
    const Task & task_;
    Thread thread_;
    int kv_head_;
    char * memory_;
    int slots_[T::stages]; // of own_key in the first tiles; then the last is that of the latest tile of K requested
    int next_page_;        // of the tile after that one
};

} // namespace ggml_paged::gpu::tensor
