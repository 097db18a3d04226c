#include "cpp/matmul/cpu/grids.h"

#include <ggml.h>

#include <algorithm>
#include <vector>

namespace ggml_paged {
namespace {

// A block has an f16 scale, and then the low byte of its first entry's index.
struct GridType {
    ggml_type type;
    size_t high_bits_at; // This byte begins with the rest of that index.
    int entry_values;
    float scale; // With this scale, and zeros in all other fields, the weights equal their codes.
    const int8_t * values;
};

template <size_t entries>
void decode_grid(const GridType & grid, uint32_t (&to)[entries]) {
    std::vector<ggml_fp16_t> block(ggml_type_size(grid.type) / sizeof(ggml_fp16_t));
    std::vector<float> weights(ggml_blck_size(grid.type));
    block[0] = ggml_fp32_to_fp16(grid.scale);
    auto * bytes = reinterpret_cast<uint8_t *>(block.data());
    for (size_t index = 0; index < entries; ++index) {
        bytes[2] = index % 256;
        bytes[grid.high_bits_at] = index / 256;
        ggml_get_type_traits(grid.type)->to_float(bytes, weights.data(), ggml_blck_size(grid.type));
        for (int i = 0; i < grid.entry_values; ++i) {
            const auto level = std::find(grid.values, grid.values + 7, weights[i]) - grid.values;
            to[index] |= level << (i % 4 * 8 + i / 4 * 4);
        }
    }
}

Grids decode_grids() {
    Grids all{};
    decode_grid({GGML_TYPE_IQ1_S, 34, 8, 8, iq1_values}, all.iq1);
    decode_grid({GGML_TYPE_IQ2_XXS, 3, 8, 8, iq2_values}, all.iq2_xxs);
    decode_grid({GGML_TYPE_IQ2_XS, 3, 8, 8, iq2_values}, all.iq2_xs);
    decode_grid({GGML_TYPE_IQ2_S, 66, 8, 8, iq2_values}, all.iq2_s);
    decode_grid({GGML_TYPE_IQ3_XXS, 3, 4, 2, iq3_xxs_values}, all.iq3_xxs);
    decode_grid({GGML_TYPE_IQ3_S, 66, 4, 1, iq3_s_values}, all.iq3_s);
    return all;
}

} // namespace

const Grids & grids() {
    static const Grids all = decode_grids();
    return all;
}

} // namespace ggml_paged
