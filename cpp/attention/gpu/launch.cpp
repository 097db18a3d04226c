#include "cpp/attention/gpu/launch.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/ggml_types.h"

#include <algorithm>
#include <array>
#include <string_view>

namespace ggml_paged::gpu {
namespace {

// Lists ggml's names for the types, in the order of `Type`. Names are compared because a fork may lack an enumerator.
constexpr std::array<std::string_view, 10> type_names = {"f32",  "f16",  "bf16", "q8_0",   "q4_0",
                                                         "q4_1", "q5_0", "q5_1", "iq4_nl", "f8_e4m3"};

bool aligned(size_t bytes, const void * data, size_t head_stride = 0, size_t row_stride = 0) {
    return (reinterpret_cast<size_t>(data) | head_stride | row_stride) % bytes == 0;
}

const char * why_not_tensor(const KvRows & rows) {
    const bool quantised = is_q8_0_or_q4_0(rows);
    if (!quantised && rows.type != Type::f16 && rows.type != Type::bf16) {
        return "it reads only f16, bf16, q8_0 and q4_0";
    }
    // Each of the kernel's asynchronous copies moves 16 bytes, or as few as 4 bytes of a quantised head.
    const int32_t copy_bytes = quantised ? 4 : 16;
    if (rows.dim > max_tensor_dim || rows.head_bytes % copy_bytes != 0) {
        return "it takes head sizes up to 256, in steps of 8, or of 64 if quantised";
    }
    if (!aligned(copy_bytes, rows.data, rows.head_stride, rows.cell_stride) || rows.cell_stride > INT32_MAX) {
        return "it needs K and V aligned to 16 bytes, or to 4 if quantised, with cells under 2 GiB apart";
    }
    return nullptr;
}

size_t state_value_bytes(const Grid & grid, int32_t v_dim) {
    return round_up(sizeof(float) * grid.states * grid.heads * v_dim, sizeof(SoftmaxStats));
}

} // namespace

Type type_of(ggml_type type, const char * name) {
    const auto * found = std::find(type_names.begin(), type_names.end(), ggml_type_name(type));
    if (found == type_names.end()) {
        fail(GGML_PAGED_UNSUPPORTED, name, " is ", ggml_type_name(type),
             ", but on a GPU it must be f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, iq4_nl or f8_e4m3");
    }
    return static_cast<Type>(found - type_names.begin());
}

ggml_type ggml_type_of(Type type) {
    return type_named(std::string(type_names.at(static_cast<size_t>(type))).c_str(), "the KV type");
}

void check_alignment(const Arguments & a) {
    for (const auto & [rows, name] : {std::pair(a.k, "k"), {a.v, "v"}}) {
        const size_t bytes = rows.type == Type::f32 ? 4 : rows.type == Type::f8_e4m3 ? 1 : 2;
        if (!aligned(bytes, rows.data, rows.head_stride, rows.cell_stride)) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "the address and strides of ", name, " must be multiples of ", bytes);
        }
    }
    if (!aligned(sizeof(float), a.q, a.q_head_stride, a.q_row_stride) || !aligned(sizeof(float), a.result)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the addresses and strides of q and the result must be multiples of 4");
    }
}

const char * why_not_tensor(const Arguments & a) {
    for (const KvRows & rows : {a.k, a.v}) {
        if (const char * reason = why_not_tensor(rows)) {
            return reason;
        }
    }
    const bool fits = aligned(16, a.q, a.q_head_stride, a.q_row_stride) && aligned(16, a.result);
    return fits ? nullptr : "it needs q and the result aligned to 16 bytes";
}

size_t state_bytes(const Grid & grid, int32_t v_dim) {
    return state_value_bytes(grid, v_dim) + sizeof(SoftmaxStats) * grid.states * grid.heads;
}

void place_states(Arguments & a, void * memory) {
    a.state_values = static_cast<float *>(memory);
    a.state_stats = reinterpret_cast<SoftmaxStats *>(static_cast<char *>(memory) + state_value_bytes(a.grid, a.v.dim));
}

} // namespace ggml_paged::gpu
