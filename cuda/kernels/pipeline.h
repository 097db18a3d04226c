// Implements a cp.async pipeline that brings K and V into shared memory ahead of their use, as tiles of 16-bit values.
// In a decode task each warp has a pipeline of its own. In any other, the warps share one.
#pragma once

#include "cuda/kernels/dequantise.h"

namespace ggml_paged::gpu::tensor {

template <typename T>
class KvPipeline {
public:
    static constexpr int key_step = T::pipelines * T::keys;

    // The constructor reads only the tables and prefetches, so the previous kernel may still be writing the KV cache.
    GGML_PAGED_DEVICE KvPipeline(const Arguments & a, const Task & task, Thread thread)
        : a_(a), task_(task), thread_(thread), kv_head_(block_kv_head(a.grid)),
          memory_(shared_memory() + T::pipelines_at + T::pipeline(thread_) * T::pipeline_bytes(a)) {
        GGML_PAGED_UNROLL
        for (int tile = 0; tile < T::stages; ++tile) {
            cells_[tile] = find_page(a.tables, task, own_key(tile));
        }
        next_page_ = find_page(a.tables, task, own_key(T::stages));
        GGML_PAGED_UNROLL
        for (int tile = 0; tile < T::stages; ++tile) {
            cells_[tile] = cell_in_page(a.tables, task, own_key(tile), cells_[tile]);
            prefetch_row(a.k, cells_[tile]);
            prefetch_row(a.v, cells_[tile]);
        }
    }

    GGML_PAGED_DEVICE void start() const {
        GGML_PAGED_UNROLL
        for (int tile = 0; tile < T::stages; ++tile) {
            request(a_.k, tile, cells_[tile], k_buffer(tile));
            if (tile + 1 < T::stages) {
                request(a_.v, tile, cells_[tile], v_buffer(tile));
            }
        }
    }

    GGML_PAGED_DEVICE int first_key(int tile) const {
        return task_.key_begin + T::pipeline(thread_) * T::keys + tile * key_step;
    }

    // Call `keys` and `values` alternately, tile after tile. Each call starts to refill the buffer that the previous
    // call returned, so that buffer must no longer be in use.
    GGML_PAGED_DEVICE const char * keys(int tile) const {
        await();
        request(a_.v, tile + T::stages - 1, cells_[T::stages - 1], v_buffer(tile + T::stages - 1));
        return as_16_bit(a_.k, k_buffer(tile));
    }

    GGML_PAGED_DEVICE const char * values(int tile) {
        await();
        const int cell = cells_[T::stages - 1] = cell_in_page(a_.tables, task_, own_key(tile + T::stages), next_page_);
        next_page_ = find_page(a_.tables, task_, own_key(tile + T::stages + 1));
        request(a_.k, tile + T::stages, cell, k_buffer(tile));
        return as_16_bit(a_.v, v_buffer(tile));
    }

private:
    // This many lanes copy one row together.
    static constexpr int row_lanes = 8;
    static constexpr int line_bytes = row_lanes * chunk_bytes;

    GGML_PAGED_DEVICE int own_first_row() const { return T::first_loaded_key(thread_); }

    // Returns the key whose cell this lane looks up. Lane i takes row i of the warp's share of the tile.
    GGML_PAGED_DEVICE int own_key(int tile) const {
        return first_key(tile) + own_first_row() + thread_.lane % T::loaded_keys;
    }

    GGML_PAGED_DEVICE char * k_buffer(int tile) const {
        return memory_ + (tile & (T::stages - 1)) * T::stage_bytes(a_);
    }
    GGML_PAGED_DEVICE char * v_buffer(int tile) const { return k_buffer(tile) + T::buffer_bytes(a_.k); }

    static GGML_PAGED_DEVICE void sync_warps() {
        if constexpr (T::uses_wgmma) {
            fence_panels();
        }
        barrier<T::pipeline_warps>();
    }

    static GGML_PAGED_DEVICE void await() {
        wait_for_copies<2 * T::stages - 2>();
        sync_warps();
    }

    GGML_PAGED_DEVICE void prefetch_row(const KvRows & kv, int cell) const {
        GGML_PAGED_ROLLED
        for (int at = thread_.lane / T::loaded_keys * line_bytes; cell >= 0 && at < kv.head_bytes;
             at += warp_lanes / T::loaded_keys * line_bytes) {
            prefetch(head_in(kv, cell) + at);
        }
    }

    // Starts to copy a tile. Past the last tile it commits an empty group, because await counts the groups.
    GGML_PAGED_DEVICE void request(const KvRows & kv, int tile, int cell, char * buffer) const {
        if (first_key(tile) < task_.key_end) {
            if (!is_q8_0_or_q4_0(kv)) {
                copy_16_bit(kv, cell, buffer);
            } else if (alignment_bits(kv) % 8 == 0) {
                copy_quantised<8>(kv, cell, buffer);
            } else {
                copy_quantised<4>(kv, cell, buffer);
            }
        }
        commit_copies();
    }

    static GGML_PAGED_DEVICE size_t alignment_bits(const KvRows & kv) {
        return reinterpret_cast<size_t>(kv.data) | kv.head_stride | kv.cell_stride | static_cast<size_t>(kv.head_bytes);
    }

    GGML_PAGED_DEVICE const char * head_in(const KvRows & kv, int cell) const {
        return kv.data + kv_head_ * kv.head_stride + int64_t{cell} * static_cast<int32_t>(kv.cell_stride);
    }

    GGML_PAGED_DEVICE void copy_16_bit(const KvRows & kv, int own_cell, char * buffer) const {
        const int chunk = thread_.lane % row_lanes;
        GGML_PAGED_UNROLL
        for (int first = 0; first < T::loaded_keys; first += warp_lanes / row_lanes) {
            const int cell = shuffle(own_cell, first + thread_.lane / row_lanes);
            const char * from = head_in(kv, cell) + chunk * chunk_bytes;
            char * to = buffer + T::chunk_at(T::keys, own_first_row() + first % 8 + thread_.lane / row_lanes, chunk);
            GGML_PAGED_UNROLL
            for (int line = 0; line < 2 * T::dim; line += line_bytes) {
                copy_async<chunk_bytes>(to + T::chunk_at(T::keys, first / 8 * 8, line / chunk_bytes), from + line,
                                        cell >= 0 && chunk * chunk_bytes + line < kv.head_bytes);
            }
        }
    }

    // Copies quantised rows as they are stored, with no padding between them. A key past the task's end is filled with
    // zeros, which gives its blocks a scale of 0.
    template <int Bytes>
    GGML_PAGED_DEVICE void copy_quantised(const KvRows & kv, int own_cell, char * buffer) const {
        constexpr int max_bytes = T::dim / quant_block_values * quant_block_bytes(Type::q8_0);
        const unsigned lane = opaque(thread_.lane);
        const int offset = lane % row_lanes * Bytes;
        GGML_PAGED_UNROLL
        for (int first = 0; first < T::loaded_keys; first += warp_lanes / row_lanes) {
            const int row = first + lane / row_lanes;
            const int cell = shuffle(own_cell, row);
            const char * from = head_in(kv, cell) + offset;
            char * to = buffer + (own_first_row() + row) * kv.head_bytes + offset;
            GGML_PAGED_UNROLL
            for (int at = 0; at < max_bytes; at += row_lanes * Bytes) {
                if (offset + at < kv.head_bytes) {
                    copy_async<Bytes>(to + at, from + at, cell >= 0);
                }
            }
        }
    }

    GGML_PAGED_DEVICE const char * as_16_bit(const KvRows & kv, const char * buffer) const {
        if (!is_q8_0_or_q4_0(kv)) {
            return buffer;
        }
        char * tile = memory_ + T::stages * T::stage_bytes(a_);
        if (kv.type == Type::q8_0) {
            dequantise<Type::q8_0>(kv, buffer, tile);
        } else {
            dequantise<Type::q4_0>(kv, buffer, tile);
        }
        sync_warps();
        return tile;
    }

    // Neighbouring lanes take neighbouring rows, which avoids bank conflicts in their loads and stores.
    template <Type Stored>
    GGML_PAGED_DEVICE void dequantise(const KvRows & kv, const char * buffer, char * tile) const {
        const unsigned lane = opaque(thread_.lane);
        const int row = own_first_row() + lane % T::loaded_keys;
        GGML_PAGED_ROLLED
        for (int pair = lane / T::loaded_keys; pair < T::dim / panel_values; pair += warp_lanes / T::loaded_keys) {
            // Padding repeats the row's first values. That is harmless, because q's padding is zero and the result's
            // padding is dropped.
            const int offset = pair * panel_values < kv.dim ? pair * QuantBlockPair<Stored>::bytes : 0;
            const QuantBlockPair<Stored> stored(buffer + row * kv.head_bytes + offset);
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
    // For `start`, cells_[i] is this lane's cell in tile i. After that only the last entry is used, for the tile whose
    // K was requested last. `next_page_` is this lane's page in the tile after that one.
    int cells_[T::stages];
    int next_page_;
};

} // namespace ggml_paged::gpu::tensor
