// Reads the types of K and V that the kernel supports directly, and converts any other type through ggml.
#pragma once

#include "cpp/attention/operands.h"
#include "cpp/simd/float_formats.h"

namespace ggml_paged::GGML_PAGED_ISA {

constexpr int32_t dim_multiple = lanes > 8 ? lanes : 8;

// Heads gives the address of one KV head in each of several keys.
struct Heads {
    const char * const * keys;
    size_t offset;

    const char * operator[](int32_t key) const { return keys[key] + offset; }
};

// The quantised formats have the interface of those in float_formats.h. A group is a scale in f16, followed by the
// integers. read() and read_all() return the integers without applying the scale.
constexpr size_t scale_bytes = sizeof(uint16_t);

inline uint16_t scale_of(const char * group) {
    uint16_t scale = 0;
    std::memcpy(&scale, group, scale_bytes);
    return scale;
}

struct Q8 {
    static constexpr bool quantised = true;
    static constexpr size_t group_bytes = scale_bytes + group_values;

    static Vec read(const char * group, size_t i) { return load_int8(group + scale_bytes + i * lanes); }
    static Group read_all(const char * group) { return load_int8_group(group + scale_bytes); }
};

// In q4_0 the low 4 bits of the bytes hold the first 16 values, and the high 4 bits hold the rest.
struct Q4 {
    static constexpr bool quantised = true;
    static constexpr size_t half = group_values / 2;
    static constexpr size_t group_bytes = scale_bytes + half;

    static Vec read(const char * group, size_t i) {
        return load_int4(group + scale_bytes + i * lanes % half, i * lanes >= half);
    }
    static Group read_all(const char * group) { return load_int4_group(group + scale_bytes); }
};

// Scaled reads a quantised format with its scale applied, and so gives the same floats as `convert`.
template <typename Format>
struct Scaled {
    static constexpr bool quantised = false;
    static constexpr size_t group_bytes = Format::group_bytes;

    static Vec read(const char * group, size_t i) { return Format::read(group, i) * splat_f16(scale_of(group)); }
};

// Calls visit(the format of `rows`). Returns false if no format fits the type and the head size, so that ggml must
// convert the rows.
template <typename Visit>
bool with_format(const Rows & rows, const Visit & visit) {
    switch (rows.dim % dim_multiple == 0 ? rows.type : Rows::Type::other) {
        case Rows::Type::f16: visit(F16()); return true;
        case Rows::Type::bf16: visit(Bf16()); return true;
        case Rows::Type::f32: visit(F32()); return true;
        case Rows::Type::q8_0: visit(Q8()); return true;
        case Rows::Type::q4_0: visit(Q4()); return true;
        default: return false;
    }
}

template <typename Format>
void convert_head(const char * from, size_t dim, float * to) {
    for (; dim >= group_values; dim -= group_values, from += Format::group_bytes, to += group_values) {
        const Vec scale = Format::quantised ? splat_f16(scale_of(from)) : splat(1);
        Vec values[group_vectors];
        GGML_PAGED_UNROLL
        for (size_t i = 0; i < group_vectors; ++i) {
            values[i] = Format::quantised ? Format::read(from, i) * scale : Format::read(from, i);
        }
        GGML_PAGED_UNROLL
        for (size_t i = 0; i < group_vectors; ++i) {
            store(to + i * lanes, values[i]);
        }
    }
    for (size_t i = 0; !Format::quantised && i < dim / lanes; ++i) {
        store(to + i * lanes, Format::read(from, i));
    }
}

// Converts `count` heads to f32, `stride` floats apart. Each is padded with zeros to a multiple of `dim_multiple`.
inline void convert(const Rows & rows, Heads heads, int32_t count, float * to, size_t stride) {
    const bool converted = with_format(rows, [&](auto format) {
        for (int32_t key = 0; key < count; ++key) {
            convert_head<decltype(format)>(heads[key], rows.dim, to + key * stride);
        }
    });
    for (int32_t key = 0; !converted && key < count; ++key, to += stride) {
        fill(to + round_up(rows.dim, dim_multiple) - dim_multiple, dim_multiple, 0);
        rows.to_float(heads[key], to, rows.dim);
    }
}

} // namespace ggml_paged::GGML_PAGED_ISA
