// K or V of random values in one of ggml's types, made without ggml.
#pragma once

#include "cpp/attention/operands.h"
#include "sequence_list.h"

#include <cmath>
#include <cstring>
#include <memory>

class RandomRows {
public:
    using Type = ggml_paged::Rows::Type;

    // Only the cells from `first_cell` on are allocated. Cells that hold no token are NaN. Type::other is laid out as
    // q8_0.
    RandomRows(Type type, int32_t dim, int32_t kv_heads, const SequenceList & list, int32_t first_cell, uint32_t seed) {
        const bool quantised = type != Type::f16 && type != Type::bf16 && type != Type::f32;
        const size_t unit = type == Type::f32 ? 4 : type == Type::q4_0 ? 18 : quantised ? 34 : 2;
        const size_t head_bytes = unit * (quantised ? dim / 32 : dim);
        const size_t cell_bytes = head_bytes * kv_heads;
        bytes_.assign(cell_bytes * (list.cells - first_cell), -1);
        rows = {
            bytes_.data() - cell_bytes * first_cell, head_bytes, cell_bytes, head_bytes, dim, type, converter(type)};

        std::mt19937 random(seed);
        for (const ggml_paged_run & run : list.runs) {
            char * const first = &bytes_[(run.slot - first_cell) * cell_bytes];
            for (char * at = first; at < first + run.length * cell_bytes; at += unit) {
                std::generate_n(at, unit, [&] { return static_cast<char>(random()); });
                const uint16_t bits = under_one(type, random());
                std::memcpy(type == Type::f32 ? at + 2 : at, &bits, sizeof(bits));
            }
        }
    }

    RandomRows(const RandomRows &) = delete;
    RandomRows & operator=(const RandomRows &) = delete;

    ggml_paged::Rows rows{};

private:
    using Converter = void (*)(const void *, float *, int64_t);

    // Returns the 16 bits that hold the exponent, chosen so that every value's magnitude is below 1.
    static uint16_t under_one(Type type, uint64_t bits) {
        switch (type) {
            case Type::f16: return bits & 0xbbff;
            case Type::bf16:
            case Type::f32: return (bits & 0x80ff) | 0x3e00;
            case Type::q4_0: return (bits & 0x87ff) | 0x2800;
            default: return (bits & 0x87ff) | 0x1800;
        }
    }

    template <typename T>
    static T read(const void * from, int64_t at) {
        T value;
        std::memcpy(&value, static_cast<const char *>(from) + at, sizeof(value));
        return value;
    }

    static float half(const void * from, int64_t at) {
        const int bits = read<uint16_t>(from, at);
        const int exponent = bits >> 10 & 31;
        const auto digits = static_cast<float>((bits & 1023) + (exponent > 0 ? 1024 : 0));
        return exponent == 31 ? NAN : std::ldexp(bits & 0x8000 ? -digits : digits, std::max(exponent, 1) - 25);
    }

    static float f16(const void * from, int64_t i) { return half(from, 2 * i); }
    static float f32(const void * from, int64_t i) { return read<float>(from, 4 * i); }

    static float bf16(const void * from, int64_t i) {
        const uint32_t bits = uint32_t{read<uint16_t>(from, 2 * i)} << 16;
        return read<float>(&bits, 0);
    }

    static float q8_0(const void * from, int64_t i) {
        return half(from, i / 32 * 34) * static_cast<float>(read<int8_t>(from, i / 32 * 34 + 2 + i % 32));
    }

    static float q4_0(const void * from, int64_t i) {
        const int byte = read<uint8_t>(from, i / 32 * 18 + 2 + i % 16);
        return half(from, i / 32 * 18) * static_cast<float>((i % 32 < 16 ? byte & 15 : byte >> 4) - 8);
    }

    template <float (*value)(const void *, int64_t)>
    static void convert(const void * from, float * to, int64_t count) {
        for (int64_t i = 0; i < count; ++i) {
            to[i] = value(from, i);
        }
    }

    static Converter converter(Type type) {
        switch (type) {
            case Type::f16: return convert<f16>;
            case Type::bf16: return convert<bf16>;
            case Type::f32: return convert<f32>;
            case Type::q4_0: return convert<q4_0>;
            default: return convert<q8_0>;
        }
    }

    std::vector<char> bytes_;
};
