// The C API for running the op on plain arrays. It wraps the arrays in ggml tensors for the back end.
#include "cpp/attention/op.h"
#include "cpp/common/arguments.h"
#include "cpp/common/ggml_types.h"

#include <ggml-cpp.h>

#include <cmath>

using namespace ggml_paged;

namespace {

ggml_tensor * wrap(ggml_context * ctx, const void * data, ggml_type type, int64_t ne0, int64_t ne1 = 1,
                   int64_t ne2 = 1) {
    if (data == nullptr) {
        return nullptr;
    }
    ggml_tensor * tensor = ggml_new_tensor_3d(ctx, type, ne0, ne1, ne2);
    tensor->data = const_cast<void *>(data);
    return tensor;
}

struct KvArray {
    const char * name;
    const void * data;
    const char * type;
    int32_t dim;
    size_t head_stride;
    size_t cell_stride;
};

ggml_tensor * wrap_kv(ggml_context * ctx, const Shape & shape, const KvArray & array) {
    require_array(array.data, 1, array.name);
    const ggml_type type = type_named(array.type, "the KV type");
    check_kv_type(type, array.dim, array.name);
    ggml_tensor * tensor = wrap(ctx, array.data, type, array.dim, shape.kv_heads, shape.cells);
    tensor->nb[1] = array.head_stride != 0 ? array.head_stride : tensor->nb[1];
    tensor->nb[2] = array.cell_stride != 0 ? array.cell_stride : tensor->nb[1] * shape.kv_heads;
    return tensor;
}

void compute(Backend & plan, const ggml_paged_arrays & arrays, float & result) {
    constexpr size_t most_tensors = 8;
    const size_t bytes = most_tensors * ggml_tensor_overhead();
    const ggml_context_ptr owner(ggml_init({bytes, nullptr, true}));
    ggml_context * ctx = owner.get();
    const Shape & shape = plan.shape();

    ggml_paged_attention_params params{};
    params.scale = arrays.scale;
    params.softcap = arrays.softcap;
    params.alibi_slopes = wrap(ctx, arrays.alibi_slopes, GGML_TYPE_F32, shape.heads);
    params.sinks = wrap(ctx, arrays.sinks, GGML_TYPE_F32, shape.heads);
    ggml_tensor * q = wrap(ctx, arrays.q, GGML_TYPE_F32, shape.k_dim, shape.heads, shape.queries);
    ggml_tensor * k =
        wrap_kv(ctx, shape, {"k", arrays.k, arrays.k_type, shape.k_dim, arrays.k_head_stride, arrays.k_slot_stride});
    ggml_tensor * v =
        wrap_kv(ctx, shape, {"v", arrays.v, arrays.v_type, shape.v_dim, arrays.v_head_stride, arrays.v_slot_stride});
    plan.compute(checked_node(q, k, v, shape, params), &result, arrays.cuda_stream);
}

} // namespace

void ggml_paged_arrays_defaults(ggml_paged_arrays * arrays, size_t size) {
    ggml_paged_arrays defaults{};
    defaults.k_type = "f16";
    defaults.v_type = "f16";
    defaults.scale = NAN;
    write_defaults(defaults, arrays, size);
}

ggml_paged_status ggml_paged_attention_compute(ggml_paged_plan * plan, const ggml_paged_arrays * arrays,
                                               float * result) {
    return guard([&] {
        compute(required(plan, "plan"), read_params(arrays, ggml_paged_arrays_defaults), required(result, "result"));
    });
}
