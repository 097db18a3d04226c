#include "group.h"

#include "warp.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

namespace twin {
namespace {

constexpr size_t panel_pitch = 128;

// Of each thread.
std::map<int, std::vector<GroupProduct>> started;

// The card permutes by the bits of the address, so a panel that is not aligned comes out wrong.
float value_at(size_t operand, size_t row, size_t column, const float * value_of) {
    const size_t offset = operand + row * panel_pitch + 2 * column;
    uint16_t bits = 0;
    std::memcpy(&bits, position.shared + (offset ^ (offset >> 7 & 7) << 4), sizeof(bits));
    return value_of[bits];
}

void multiply(const Lanes & lanes) {
    const auto of = [&](int lane) -> const GroupProduct & { return *static_cast<GroupProduct *>(lanes[lane]); };
    const GroupProduct & product = of(0);
    const float * value_of = values_by_bits(product.brain);
    const bool from_registers = product.a_registers != nullptr;
    float a[16][16];
    for (int lane = 0; from_registers && lane < warp_size; ++lane) {
        unpack_a(of(lane).a_registers, lane, value_of, a);
    }
    for (int i = 0; !from_registers && i < 16 * 16; ++i) {
        a[i / 16][i % 16] = value_at(product.a, position.thread / warp_size * 16 + i / 16, i % 16, value_of);
    }
    for (int tile = 0; tile < 8; ++tile) {
        float b[16][8];
        for (int k = 0; k < 16; ++k) {
            for (int j = 0; j < 8; ++j) {
                const int column = 8 * tile + j;
                b[k][j] = from_registers ? value_at(product.b, k, column, value_of)
                                         : value_at(product.b, column, k, value_of);
            }
        }
        float c[16][8] = {};
        add_product(a, b, c);
        for (int lane = 0; lane < warp_size; ++lane) {
            std::fill_n(of(lane).c[tile], product.adds ? 0 : 4, 0.0F);
            add_fragment(c, lane, of(lane).c[tile]);
        }
    }
}

} // namespace

void start_group_product(const GroupProduct & product) {
    constexpr size_t chunk = 16;
    const size_t b_rows = product.a_registers != nullptr ? 16 : 64;
    check_shared(position.shared + product.b + (b_rows - 1) * panel_pitch, chunk);
    started[position.thread].push_back(product);
}

void wait_for_group_products(Site site) {
    for (GroupProduct & product : std::exchange(started[position.thread], {})) {
        if (!is_omitted(site)) {
            meet_warp(multiply, &product);
        }
    }
}

} // namespace twin
