#include "cpp/matmul/strategy.h"

#include "cpp/matmul/float_matmul.h"

#include <algorithm>
#include <cstring>

namespace ggml_paged {
namespace {

using Thread = ggml_paged_cpu_thread;

constexpr int64_t padding = 4;

// The last rows of a batch, up to this many, are copied and padded as one matrix. So a small batch is a single matmul,
// which reads the weights only once.
constexpr int64_t most_padded_rows = 32;

char * row_of(const ggml_tensor & matrix, int64_t row) {
    return static_cast<char *>(matrix.data) + row * matrix.nb[1];
}

void shape_as(ggml_tensor & tensor, void * data, int64_t rows, size_t row_bytes) {
    tensor.data = data;
    tensor.ne[1] = rows;
    tensor.ne[2] = tensor.ne[3] = 1;
    tensor.nb[1] = row_bytes;
    tensor.nb[2] = tensor.nb[3] = rows * row_bytes;
}

// One 2D slice of each of a matmul's three tensors. Each thread has its own copies of the tensors' descriptions.
struct Matrices {
    ggml_tensor weights;
    ggml_tensor x;
    ggml_tensor result;

    void compute(const Thread & thread, void * work = nullptr, size_t work_bytes = 0) {
        result.src[0] = &weights;
        result.src[1] = &x;
        thread.compute(&thread, &result, false, work, work_bytes);
    }
};

// Calls visit(Matrices, is_first) for each 2D slice of the node.
template <typename Visit>
void for_each_matrix(const ggml_tensor & node, const Visit & visit) {
    for (int64_t i3 = 0; i3 < node.ne[3]; ++i3) {
        for (int64_t i2 = 0; i2 < node.ne[2]; ++i2) {
            Matrices m{*node.src[0], *node.src[1], node};
            for (ggml_tensor * t : {&m.weights, &m.x, &m.result}) {
                const size_t offset = i2 * t->ne[2] / node.ne[2] * t->nb[2] + i3 * t->ne[3] / node.ne[3] * t->nb[3];
                shape_as(*t, row_of(*t, 0) + offset, t->ne[1], t->nb[1]);
            }
            visit(m, i2 + i3 == 0);
        }
    }
}

void run_float_kernel(const Thread * thread, const ggml_tensor * node, void *) {
    FloatMatmul matmul{};
    matmul.weight_stride = node->src[0]->nb[1];
    matmul.weight_type = node->src[0]->type;
    matmul.dim = static_cast<int32_t>(node->src[0]->ne[0]);
    matmul.first = first_column_of(*node, thread->index, thread->count);
    matmul.last = first_column_of(*node, thread->index + 1, thread->count);
    matmul.x_stride = node->src[1]->nb[1] / sizeof(float);
    matmul.rows = node->ne[1];
    matmul.result_stride = node->nb[1] / sizeof(float);
    for_each_matrix(*node, [&](const Matrices & m, bool) {
        matmul.weights = static_cast<const char *>(m.weights.data);
        matmul.x = static_cast<const float *>(m.x.data);
        matmul.result = static_cast<float *>(m.result.data);
        compute_float_matmul(matmul);
    });
}

// The scratch memory holds the padded x, then x as ggml converts it for the weights' type, and then the result.
size_t padding_floats(const ggml_tensor & node) {
    return most_padded_rows * (2 * node.src[0]->ne[0] + node.ne[0]);
}

// Computes the rows from `first` on, padded with copies of the last row.
void compute_padded(const Thread & thread, const Matrices & m, int64_t first, float * scratch) {
    const int64_t rows = m.x.ne[1] - first;
    const int64_t x_floats = most_padded_rows * m.x.ne[0];
    Matrices padded = m;
    shape_as(padded.x, scratch, round_up(rows, padding), m.x.ne[0] * sizeof(float));
    shape_as(padded.result, scratch + 2 * x_floats, padded.x.ne[1], m.result.ne[0] * sizeof(float));
    for (int64_t i = thread.index; i < padded.x.ne[1]; i += thread.count) {
        std::memcpy(row_of(padded.x, i), row_of(m.x, first + std::min(i, rows - 1)), padded.x.nb[1]);
    }
    thread.wait(&thread);
    padded.compute(thread, scratch + x_floats, x_floats * sizeof(float));
    thread.wait(&thread);
    for (int64_t i = thread.index; i < rows; i += thread.count) {
        std::memcpy(row_of(m.result, first + i), row_of(padded.result, i), padded.result.nb[1]);
    }
}

void run_padded(const Thread * thread, const ggml_tensor * node, void * scratch) {
    const int64_t rows = node->ne[1];
    const int64_t whole = rows % padding == 0 ? rows : rows / most_padded_rows * most_padded_rows;
    for_each_matrix(*node, [&](const Matrices & m, bool is_first) {
        if (!is_first) {
            thread->wait(thread);
        }
        if (whole > 0) {
            Matrices head = m;
            for (ggml_tensor * t : {&head.x, &head.result}) {
                shape_as(*t, t->data, whole, t->nb[1]);
            }
            head.compute(*thread);
        }
        if (whole < rows) {
            compute_padded(*thread, m, whole, static_cast<FloatBuffer *>(scratch)->data());
        }
    });
}

void run_row_by_row(const Thread * thread, const ggml_tensor * node, void *) {
    for_each_matrix(*node, [&](Matrices m, bool is_first) {
        if (!is_first) {
            thread->wait(thread);
        }
        for (ggml_tensor * t : {&m.x, &m.result}) {
            std::swap(t->ne[1], t->ne[2]);
            t->nb[2] = t->nb[1];
        }
        m.compute(*thread);
    });
}

void run_reference(const Thread * thread, const ggml_tensor * node, void *) {
    compute_untagged(*thread, *node, true);
}

} // namespace

const char * name_of(MatmulStrategy strategy) {
    constexpr const char * names[] = {"ggml's matmul", "the float matmul", "ggml's matmul with padded rows",
                                      "ggml's matmul row by row", "ggml's reference matmul"};
    return names[static_cast<int>(strategy)];
}

std::vector<MatmulStrategy> strategies_for(const ggml_tensor & node) {
    if (node.op == GGML_OP_MUL_MAT_ID) {
        return {MatmulStrategy::stock, MatmulStrategy::reference};
    }
    const ggml_tensor & weights = *node.src[0];
    const bool is_repacked = buffer_of(weights) != nullptr && !ggml_backend_buffer_is_host(buffer_of(weights));
    if (is_repacked) {
        return {MatmulStrategy::stock, MatmulStrategy::padded, MatmulStrategy::row_by_row};
    }
    if (!is_float(weights)) {
        return {MatmulStrategy::stock, MatmulStrategy::row_by_row};
    }
    return {node.src[1]->type == GGML_TYPE_F32 ? MatmulStrategy::float_kernel : MatmulStrategy::row_by_row};
}

void set_strategy(MatmulStrategy strategy, ggml_tensor & node, FloatBuffer & scratch) {
    constexpr decltype(ggml_paged_cpu_tag::run) runs[] = {nullptr, run_float_kernel, run_padded, run_row_by_row,
                                                          run_reference};
    if (strategy == MatmulStrategy::padded) {
        scratch.reserve(padding_floats(node));
    }
    if (strategy != MatmulStrategy::stock) {
        write_tag(node, {runs[static_cast<int>(strategy)], &scratch});
    }
}

} // namespace ggml_paged
