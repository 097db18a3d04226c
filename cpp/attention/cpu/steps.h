// The two matmuls of a decode task, q times K and the weights times V, for the keys of one step and some rows of one KV
// head. The vector lanes run along the head dimension.
#pragma once

#include "cpp/attention/cpu/streams.h"
#include "cpp/simd/tiles.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Grouped holds the rows of q, or of the result, for one KV head, as [group][row][group_vectors]. Everything that a
// loop needs from one group then lies at constant offsets from one pointer.
struct Grouped {
    Vec * first;
    size_t stride; // vectors from one group to the next

    Grouped from_row(size_t row) const { return {first + row * group_vectors, stride}; }

    // Returns a vector of the first row.
    Vec & operator[](size_t vector) const { return first[vector / group_vectors * stride + vector % group_vectors]; }
};

// At most this many rows share one load of K or V.
constexpr int most_float_rows = registers == 16 ? 6 : 8;
constexpr int most_integer_rows = 8;

// A tile of `rows` rows takes this many vectors of K or V at once.
template <int rows>
constexpr int tile_width = tile_sums / rows >= 4 ? 4 : 2;

// The CPU looks only a few keys ahead, so without this prefetch the streams would wait for their lines one after
// another. The address may lie past the end of the pool, since a prefetch cannot fault.
template <typename Format>
GGML_PAGED_INLINE void prefetch_ahead(const char * group) {
    GGML_PAGED_UNROLL
    for (size_t at = 0; at < Format::group_bytes; at += line_bytes) {
        GGML_PAGED_PREFETCH(group + lead_bytes + at);
    }
}

// Sets scores[row][key] to the sum of the lanes of sums[row][key].
template <int rows, int keys>
GGML_PAGED_INLINE void store_scores(const Vec * sums, float * scores) {
    const auto score = [&](ptrdiff_t i) { return scores + i / keys * step_keys + i % keys; };
    GGML_PAGED_UNROLL
    for (int i = 0; i < rows * keys; i += 4) {
        const int j = i + 2 < rows * keys ? i + 2 : i;
        store_sums(sums[i], sums[i + 1], sums[j], sums[j + 1], score(i), score(j));
    }
}

// Computes scores[row][key] = q[row] . k[key].
template <typename Format, int rows>
GGML_PAGED_NOINLINE void score_step(Grouped q, Heads k, size_t dim, float * scores) {
    constexpr int keys = tile_width<rows>;
    const size_t whole_bytes = dim / group_values * Format::group_bytes;
    GGML_PAGED_NO_UNROLL
    for (int first = 0; first < step_keys; first += keys) {
        Vec sums[rows * keys];
        const char * key[keys];
        GGML_PAGED_UNROLL
        for (int i = 0; i < rows * keys; ++i) {
            sums[i] = splat(0);
            key[i % keys] = k[first + i % keys];
        }
        const Vec * query = q.first;
        size_t at = 0;
        const auto add_vector = [&](size_t i) {
            add_outer_product<rows, keys>(
                sums, [&](size_t r) { return in_register(query[r * group_vectors + i]); },
                [&](int t) { return Format::read(key[t] + at, i); });
        };
        for (; at < whole_bytes; at += Format::group_bytes, query += q.stride) {
            GGML_PAGED_UNROLL
            for (int t = 0; t < keys; ++t) {
                prefetch_ahead<Format>(key[t] + at);
            }
            GGML_PAGED_UNROLL
            for (size_t i = 0; i < group_vectors; ++i) {
                add_vector(i);
            }
        }
        GGML_PAGED_NO_UNROLL
        for (size_t i = 0; i < dim % group_values / lanes; ++i) {
            add_vector(i);
        }
        store_scores<rows, keys>(sums, scores + first);
    }
}

// Computes the scores for a quantised K in integers, because converting K to f32 would cost more than the smaller reads
// save. `q` is [group][row], with `q_stride` rows.
template <typename Format, int rows>
GGML_PAGED_NOINLINE void score_step_in_integers(const Group * q, size_t q_stride, Heads k, size_t dim, float * scores) {
    constexpr int keys = rows <= 2 ? 4 : 2;
    constexpr int together = rows <= registers / 4 ? keys : 1;
    const size_t bytes = dim / group_values * Format::group_bytes;
    GGML_PAGED_NO_UNROLL
    for (int first = 0; first < step_keys; first += keys) {
        Vec sums[rows * keys];
        GGML_PAGED_UNROLL
        for (int pass = 0; pass < keys; pass += together) {
            const char * key[together];
            GGML_PAGED_UNROLL
            for (int i = 0; i < rows * together; ++i) {
                sums[i / together * keys + pass + i % together] = splat(0);
                key[i % together] = k[first + pass + i % together];
            }
            const Group * query = q;
            for (size_t at = 0; at < bytes; at += Format::group_bytes, query += q_stride) {
                GGML_PAGED_UNROLL
                for (int t = 0; t < together; ++t) {
                    prefetch_ahead<Format>(key[t] + at);
                    const Vec scale = splat_f16(scale_of(key[t] + at));
                    const Group integers = Format::read_all(key[t] + at);
                    GGML_PAGED_UNROLL
                    for (int r = 0; r < rows; ++r) {
                        Vec & sum = sums[r * keys + pass + t];
                        sum = fma(dot(integers, query[r]), scale, sum);
                    }
                }
            }
        }
        store_scores<rows, keys>(sums, scores + first);
    }
}

// Adds the sum of weights[row][key] * v[key] to values[row], for `width` vectors of the group at offset `at`. The
// vectors start at `first` and are spread evenly over the group, so that both halves of a byte of q4_0 fall in one
// tile.
template <typename Format, int rows, int width>
GGML_PAGED_INLINE void add_value_tile(const float * weights, const char * const * keys, size_t at, size_t first,
                                      Vec * values) {
    const auto vector = [&](size_t i) { return first + i * (group_vectors / width); };
    const auto value = [&](size_t i) -> Vec & { return values[i / width * group_vectors + vector(i % width)]; };
    Vec sums[rows * width];
    GGML_PAGED_UNROLL
    for (int i = 0; i < rows * width; ++i) {
        sums[i] = in_register(value(i));
    }
    GGML_PAGED_UNROLL
    for (int t = 0; t < step_keys; ++t) {
        if (width > 1 && t % (group_vectors / width) == static_cast<int>(first)) {
            prefetch_ahead<Format>(keys[t] + at);
        }
        add_outer_product<rows, width>(
            sums, [&](int r) { return splat(weights[r * step_keys + t]); },
            [&](size_t i) { return Format::read(keys[t] + at, vector(i)); });
    }
    GGML_PAGED_UNROLL
    for (int i = 0; i < rows * width; ++i) {
        value(i) = sums[i];
    }
}

// Sets scaled[group][row][key] to weights[row][key] times the scale of that key's group. This saves scaling each value.
template <typename Format, int rows>
GGML_PAGED_INLINE void scale_weights(const float * weights, const char * const * keys, size_t at, size_t end,
                                     float * scaled) {
    for (; at < end; at += Format::group_bytes, scaled += ptrdiff_t{rows} * step_keys) {
        GGML_PAGED_REGISTER_ARRAY(uint16_t, halves, step_keys) = {};
        GGML_PAGED_UNROLL
        for (int t = 0; t < step_keys; ++t) {
            halves[t] = scale_of(keys[t] + at);
        }
        GGML_PAGED_UNROLL
        for (int i = 0; i < rows * step_keys; i += lanes) {
            store(scaled + i,
                  load(weights + i) * F16::read(reinterpret_cast<const char *>(&halves), i % step_keys / lanes));
        }
    }
}

// Adds the sum of weights[row][key] * v[key] to values[row]. `scaled` is scratch memory for scale_weights().
template <typename Format, int rows>
GGML_PAGED_NOINLINE void add_value_step(const float * weights, Heads v, size_t dim, Grouped values, float * scaled) {
    constexpr int width = tile_width<rows> < group_vectors ? tile_width<rows> : group_vectors;
    const char * keys[step_keys];
    GGML_PAGED_UNROLL
    for (int t = 0; t < step_keys; ++t) {
        keys[t] = v.keys[t];
    }
    const size_t end = v.offset + dim / group_values * Format::group_bytes;
    if constexpr (Format::quantised) {
        scale_weights<Format, rows>(weights, keys, v.offset, end, scaled);
        weights = scaled;
    }
    Vec * group = values.first;
    for (size_t at = v.offset; at < end; at += Format::group_bytes, group += values.stride) {
        GGML_PAGED_UNROLL
        for (size_t first = 0; first < group_vectors / width; ++first) {
            add_value_tile<Format, rows, width>(weights, keys, at, first, group);
        }
        weights += Format::quantised ? rows * step_keys : 0;
    }
    GGML_PAGED_NO_UNROLL
    for (size_t i = 0; !Format::quantised && i < dim % group_values / lanes; ++i) {
        add_value_tile<Format, rows, 1>(weights, keys, end, i, group);
    }
}

} // namespace ggml_paged::GGML_PAGED_ISA
