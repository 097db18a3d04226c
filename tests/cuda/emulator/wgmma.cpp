#include "wgmma.h"

#include "warp.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

namespace emulator {
namespace {

constexpr size_t panel_pitch = 128;

// Holds the wgmmas that each thread has started and not yet waited for.
std::map<int, std::vector<Wgmma>> started;

// The GPU swizzles by the bits of the address, so a misaligned panel gives wrong values here too.
float value_at(size_t operand, size_t row, size_t column, const float * value_of) {
    const size_t offset = operand + row * panel_pitch + 2 * column;
    uint16_t bits = 0;
    std::memcpy(&bits, position.shared + (offset ^ (offset >> 7 & 7) << 4), sizeof(bits));
    return value_of[bits];
}

void multiply(const Lanes & lanes) {
    const auto of = [&](int lane) -> const Wgmma & { return *static_cast<Wgmma *>(lanes[lane]); };
    const Wgmma & wgmma = of(0);
    const float * value_of = values_by_bits(wgmma.is_bf16);
    const bool from_registers = wgmma.a_registers != nullptr;
    float a[16][16];
    for (int lane = 0; from_registers && lane < warp_size; ++lane) {
        unpack_a(of(lane).a_registers, lane, value_of, a);
    }
    for (int i = 0; !from_registers && i < 16 * 16; ++i) {
        a[i / 16][i % 16] = value_at(wgmma.a, position.thread / warp_size * 16 + i / 16, i % 16, value_of);
    }
    for (int tile = 0; tile < 8; ++tile) {
        float b[16][8];
        for (int k = 0; k < 16; ++k) {
            for (int j = 0; j < 8; ++j) {
                const int column = 8 * tile + j;
                b[k][j] =
                    from_registers ? value_at(wgmma.b, k, column, value_of) : value_at(wgmma.b, column, k, value_of);
            }
        }
        float c[16][8] = {};
        accumulate_matmul(a, b, c);
        for (int lane = 0; lane < warp_size; ++lane) {
            std::fill_n(of(lane).c[tile], wgmma.accumulates ? 0 : 4, 0.0F);
            add_fragment(c, lane, of(lane).c[tile]);
        }
    }
}

} // namespace

void start_wgmma(const Wgmma & wgmma) {
    constexpr size_t chunk = 16;
    const size_t b_rows = wgmma.a_registers != nullptr ? 16 : 64;
    check_shared(position.shared + wgmma.b + (b_rows - 1) * panel_pitch, chunk);
    started[position.thread].push_back(wgmma);
}

void wait_for_wgmma(Site site) {
    for (Wgmma & wgmma : std::exchange(started[position.thread], {})) {
        if (!is_omitted(site)) {
            run_in_warp(multiply, &wgmma);
        }
    }
}

} // namespace emulator
