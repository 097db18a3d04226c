// Compares the emulator's fragment layouts, and the kernel's panels and descriptors, with CuTe's. It runs on the host,
// and prints the name of each comparison with its result.
#include "cuda/descriptor.h"
#include "warp.h"

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
#include <cute/tensor.hpp>
#include <ggml.h>

#include <cstdio>
#include <cstring>
#include <tuple>

// Returns Tiling::chunk_at for 64 keys of 128 values. The test compiles it apart, as the emulator's headers define
// names of CUDA's.
int our_chunk_at(int key, int chunk);

namespace {

namespace gmma = cute::SM90::GMMA;
using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
using cute::half_t;

// CuTe numbers a matrix's values by columns, and B is transposed.
int a_at(int index) {
    return index * 37 % 23 - 11;
}

int b_at(int index) {
    return index * 29 % 19 - 9;
}

bool mma_agrees() {
    uint32_t a[32][4] = {};
    float c[32][4] = {};
    emulator::Mma operands[32] = {};
    emulator::Lanes lanes;
    const auto put = [](uint32_t * words, int i, int value) {
        words[i / 2] |= uint32_t{ggml_fp32_to_fp16(static_cast<float>(value))} << 16 * (i % 2);
    };
    for (int lane = 0; lane < 32; ++lane) {
        operands[lane] = {c[lane], a[lane], {}};
        lanes[lane] = &operands[lane];
        for (int i = 0; i < 8; ++i) {
            put(a[lane], i, a_at(Mma::ALayout()(lane, i)));
        }
        for (int i = 0; i < 4; ++i) {
            put(operands[lane].b, i, b_at(Mma::BLayout()(lane, i)));
        }
    }
    emulator::mma_f16(lanes);
    bool agrees = true;
    for (int i = 0; i < 32 * 4; ++i) {
        const int place = Mma::CLayout()(i / 4, i % 4);
        int sum = 0;
        for (int k = 0; k < 16; ++k) {
            sum += a_at(place % 16 + 16 * k) * b_at(place / 16 + 8 * k);
        }
        agrees &= c[i / 4][i % 4] == static_cast<float>(sum);
    }
    return agrees;
}

// CuTe's layouts of a copy count bits.
template <typename Instruction>
bool load_agrees(void (*load)(const emulator::Lanes &)) {
    using Traits = cute::Copy_Traits<Instruction>;
    uint16_t rows[32][8];
    uint32_t loaded[32][4];
    emulator::MatrixLoad operands[32];
    emulator::Lanes lanes;
    for (int lane = 0; lane < 32; ++lane) {
        for (int i = 0; i < 8; ++i) {
            rows[lane][i] = typename Traits::SrcLayout()(lane, 16 * i);
        }
        operands[lane] = {rows[lane], loaded[lane]};
        lanes[lane] = &operands[lane];
    }
    load(lanes);
    bool agrees = true;
    for (int i = 0; i < 32 * 8; ++i) {
        const int value = loaded[i / 8][i % 8 / 2] >> 16 * (i % 2) & 0xffff;
        agrees &= value == typename Traits::DstLayout()(i / 8, 16 * (i % 8));
    }
    return agrees;
}

// Each warp of a wgmma holds 16 rows, laid out as for mma. One of mma's tiles has `width` columns, and `values` in a
// lane.
template <typename Ours, typename Theirs>
bool warps_hold_mma_tiles(int values, int width) {
    bool agrees = true;
    for (int thread = 0; thread < 128; ++thread) {
        for (int i = 0; i < cute::size<1>(Theirs()); ++i) {
            const int place = Ours()(thread % 32, i % values);
            agrees &= Theirs()(thread, i) == thread / 32 * 16 + place % 16 + 64 * (i / values * width + place / 16);
        }
    }
    return agrees;
}

// For q and K, a key is a row of the operand. For V it is a column, which CuTe calls MN-major.
bool panels_agree() {
    const auto k = cute::as_position_independent_swizzle_tensor(cute::make_tensor(
        cute::make_smem_ptr<half_t>(nullptr),
        cute::tile_to_shape(gmma::Layout_K_SW128_Atom<half_t>(), cute::Shape<cute::_64, cute::_128>())));
    const auto v = cute::as_position_independent_swizzle_tensor(
        cute::make_tensor(cute::make_smem_ptr<half_t>(nullptr),
                          cute::tile_to_shape(gmma::Layout_MN_SW128_Atom<half_t>(),
                                              cute::Shape<cute::_128, cute::_64>(), cute::Step<cute::_2, cute::_1>())));
    bool agrees = true;
    for (int key = 0; key < 64; ++key) {
        for (int column = 0; column < 128; ++column) {
            const int ours = our_chunk_at(key, column / 8) / 2 + column % 8;
            agrees &= ours == k.layout()(key, column) && ours == v.layout()(column, key);
        }
    }
    return agrees;
}

// On the host CuTe gives every operand the address 0. The leading offset is not read for an operand of one panel.
template <gmma::Major Major>
bool descriptor_agrees() {
    const auto panel = cute::make_tensor(
        cute::make_smem_ptr<half_t>(nullptr),
        cute::tile_to_shape(gmma::Layout_SW128_Atom<half_t, Major>(), cute::Shape<cute::_64, cute::_64>()));
    cute::GmmaDescriptor theirs = gmma::make_gmma_desc<Major>(
        cute::local_tile(panel, cute::Shape<cute::_64, cute::_16>(), cute::make_coord(0, 0)));
    theirs.bitfield.leading_byte_offset_ = 0;
    theirs.bitfield.start_address_ = (0x1c400 + 96) >> 4;
    return theirs.desc_ == ggml_paged::gpu::panel_descriptor(0x1c400, 96);
}

void report(const char * name, bool agrees) {
    std::printf("%s: %s\n", name, agrees ? "agrees" : "differs");
}

} // namespace

int main() {
    report("mma", mma_agrees());
    using MmaInF16 = cute::MMA_Traits<cute::SM80_16x8x16_F16F16F16F16_TN>;
    report("mma in f16", std::is_same_v<std::tuple<Mma::ALayout, Mma::BLayout, Mma::CLayout>,
                                        std::tuple<MmaInF16::ALayout, MmaInF16::BLayout, MmaInF16::CLayout>>);
    report("ldmatrix", load_agrees<cute::SM75_U32x4_LDSM_N>(emulator::load_matrices));
    report("ldmatrix.trans", load_agrees<cute::SM75_U16x8_LDSM_T>(emulator::load_matrices_transposed));
    report("wgmma's A", warps_hold_mma_tiles<Mma::ALayout, gmma::ALayout_64x16>(8, 16));
    report("wgmma's C", warps_hold_mma_tiles<Mma::CLayout, gmma::CLayout_64x64>(4, 8));
    report("panels", panels_agree());
    report("descriptor of K", descriptor_agrees<gmma::Major::K>());
    report("descriptor of V", descriptor_agrees<gmma::Major::MN>());
}
