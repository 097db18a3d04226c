#include "cpp/matmul/cpu/runner.h"

#include "cpp/matmul/tensors.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {
namespace {

// A fused matmul keeps its MatmulOutput in its op_params, just before the tag. ggml leaves zeros there.
constexpr size_t output_offset = GGML_PAGED_CPU_TAG_OFFSET - sizeof(MatmulOutput);

// A window of strips has about this many bytes, so that each of its streams is a few pages long.
constexpr size_t window_bytes = 32768;

// Returns null if no kernel can read the weights: they are of another type or shape, on a GPU, in a layout such as
// AMX's, or not loaded.
const WeightFormat * format_of(const WeightFormats & formats, const ggml_tensor & weights) {
    ggml_backend_buffer_t buffer = buffer_of(weights);
    if (buffer == nullptr || weights.data == nullptr ||
        ggml_backend_buffer_get_usage(buffer) != GGML_BACKEND_BUFFER_USAGE_WEIGHTS || weights.ne[1] < min_weight_rows ||
        weights.ne[0] % min_block_values != 0 || weights.nb[0] != ggml_type_size(weights.type) ||
        weights.nb[1] != ggml_row_size(weights.type, weights.ne[0])) {
        return nullptr;
    }
    const bool is_repacked = !ggml_backend_buffer_is_host(buffer);
    if (is_repacked && (ggml_backend_buffer_name(buffer) != std::string_view("CPU_REPACK") ||
                        weights.view_src != nullptr || weights.ne[1] % 8 != 0)) {
        return nullptr;
    }
    const WeightFormat * found = std::find_if(formats.begin(), formats.end(), [&](const WeightFormat & format) {
        return format.type == weights.type && format.is_repacked == is_repacked;
    });
    return found != formats.end() ? found : nullptr;
}

// Returns the distance between the quantised activations of two tokens. It is an odd number of cache lines, so that the
// tokens of a tile fall into different sets of the cache.
size_t token_bytes(const StripKernel & kernel, int64_t dim) {
    return (ceil_div<size_t>(dim / kernel.block_values * kernel.block_bytes, 64) | 1) * 64;
}

int64_t matrices_of(const ggml_tensor & weights) {
    return weights.ne[2] * weights.ne[3];
}

// Indices past the tensor's size wrap around, which broadcasts it.
float * row_at(const ggml_tensor & t, int64_t i1, int64_t i2, int64_t i3) {
    return element_of<float>(t, 0, i1 % t.ne[1], i2 % t.ne[2], i3 % t.ne[3]);
}

const char * matrix_at(const ggml_tensor & weights, int64_t matrix) {
    const int64_t i3 = matrix < weights.ne[2] ? 0 : matrix / weights.ne[2];
    return static_cast<const char *>(weights.data) + (matrix - i3 * weights.ne[2]) * weights.nb[2] + i3 * weights.nb[3];
}

// True if --numa has spread the threads over several nodes. A thread's share of the weights then lies in its own node.
bool ggml_uses_numa() {
    ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
    void * is_numa = cpu != nullptr ? ggml_backend_reg_get_proc_address(cpu, "ggml_backend_cpu_is_numa") : nullptr;
    return is_numa != nullptr && reinterpret_cast<bool (*)()>(is_numa)();
}

// Calls visit(matrix, row of the activations, i1, i2, i3) for each row of the result.
template <typename Visit>
void for_each_token(const ggml_tensor & node, const Visit & visit) {
    const ggml_tensor & weights = *node.src[0];
    const ggml_tensor & x = *node.src[1];
    const ggml_tensor * ids = node.op == GGML_OP_MUL_MAT_ID ? node.src[2] : nullptr;
    for (int64_t i3 = 0; i3 < node.ne[3]; ++i3) {
        for (int64_t i2 = 0; i2 < node.ne[2]; ++i2) {
            const int64_t broadcast = i3 * weights.ne[3] / node.ne[3] * weights.ne[2] + i2 * weights.ne[2] / node.ne[2];
            for (int64_t i1 = 0; i1 < node.ne[1]; ++i1) {
                int64_t matrix = broadcast;
                if (ids != nullptr) {
                    const char * id = static_cast<const char *>(ids->data) + i1 * ids->nb[0] + i2 * ids->nb[1];
                    matrix = *reinterpret_cast<const int32_t *>(id);
                }
                visit(matrix, (i3 * x.ne[2] + i2) * x.ne[1] + (i1 < x.ne[1] ? i1 : i1 % x.ne[1]), i1, i2, i3);
            }
        }
    }
}

} // namespace

GGML_PAGED_DISPATCH(GGML_PAGED_INT8_ISAS, WeightFormats, weight_formats)

MatmulRunner::MatmulRunner(const WeightFormats & formats) : formats_(formats), is_numa_(ggml_uses_numa()) {}

const WeightFormat * MatmulRunner::format_for(const ggml_tensor & node) const {
    const bool takes_floats = is_matmul(node) && node.type == GGML_TYPE_F32 && node.src[1]->type == GGML_TYPE_F32 &&
                              node.src[1]->nb[0] == sizeof(float);
    return takes_floats ? format_of(formats_, *node.src[0]) : nullptr;
}

int64_t MatmulRunner::tokens_per_matrix(const ggml_tensor & node) {
    return ceil_div(ggml_nrows(&node), matrices_of(*node.src[0]));
}

void MatmulRunner::tag(ggml_tensor & node, const WeightFormat & format) {
    const ggml_tensor & weights = *node.src[0];
    const StripKernel & kernel = format.kernel_for(tokens_per_matrix(node));
    activations_.reserve(ggml_nrows(node.src[1]) * token_bytes(kernel, weights.ne[0]) / sizeof(float));
    tokens_.resize(std::max<size_t>(tokens_.size(), ggml_nrows(&node)));
    counts_.reserve(matrices_of(weights));
    ends_.reserve(matrices_of(weights));
    tasks_.reserve(ggml_nrows(&node));
    const auto run = [](const ggml_paged_cpu_thread * thread, const ggml_tensor * tagged, void * runner) {
        static_cast<MatmulRunner *>(runner)->compute(*thread, *tagged);
    };
    write_tag(node, {run, this});
}

bool MatmulRunner::has_tagged(const ggml_tensor & node) const {
    return op_param<ggml_paged_cpu_tag>(node, GGML_PAGED_CPU_TAG_OFFSET).data == this && is_matmul(node);
}

MatmulOutput MatmulRunner::output_of(const ggml_tensor & node) {
    const auto output = op_param<MatmulOutput>(node, output_offset);
    return output.result != nullptr ? output : MatmulOutput{Epilogue::none, false, &node, nullptr};
}

void MatmulRunner::set_output(ggml_tensor & node, const MatmulOutput & output) {
    set_op_param(node, output_offset, output);
}

void MatmulRunner::compute(const ggml_paged_cpu_thread & thread, const ggml_tensor & node) {
    const ggml_tensor & weights = *node.src[0];
    const WeightFormat * format = format_of(formats_, weights);
    if (format == nullptr) { // With several back ends, ggml's scheduler may have put a copy in place of the weights.
        compute_untagged(thread, node, false);
        return;
    }
    const StripKernel & kernel = format->kernel_for(tokens_per_matrix(node));
    const MatmulOutput output = output_of(node);
    if (thread.index == 0) {
        ++runs_;
        fused_runs_ += output.epilogue != Epilogue::none ? 1 : 0;
        group_tokens(node, output, kernel);
        tasks_.divide(kernel, output.result->ne[0], counts_, thread.count, !is_numa_);
    }
    if (!output.is_quantised) {
        quantise(thread, *node.src[1], kernel);
    }
    thread.wait(&thread);
    for (int64_t i = ends_.back() + thread.index; i < ggml_nrows(&node); i += thread.count) {
        std::fill_n(tokens_[i].result, output.result->ne[0], 0.0F); // The token is routed to no expert.
    }
    multiply(thread.index, weights, output, kernel);
}

void MatmulRunner::quantise(const ggml_paged_cpu_thread & thread, const ggml_tensor & x, const StripKernel & kernel) {
    const int64_t row_blocks = x.ne[0] / kernel.block_values;
    const int64_t blocks = ggml_nrows(&x) * row_blocks;
    const int64_t end = blocks * (thread.index + 1) / thread.count;
    for (int64_t block = blocks * thread.index / thread.count; block < end;) {
        const int64_t row = block / row_blocks;
        const int64_t first = block % row_blocks;
        const int64_t count = std::min(row_blocks - first, end - block);
        const float * from = row_at(x, row, row / x.ne[1], row / x.ne[1] / x.ne[2]);
        kernel.quantise(from + first * kernel.block_values, count * kernel.block_values,
                        activations() + row * token_bytes(kernel, x.ne[0]) + first * kernel.block_bytes);
        block += count;
    }
}

// Sorts the tokens by matrix, with a counting sort.
void MatmulRunner::group_tokens(const ggml_tensor & node, const MatmulOutput & output, const StripKernel & kernel) {
    const ggml_tensor & weights = *node.src[0];
    const auto exists = [&](int64_t matrix) { return matrix >= 0 && matrix < matrices_of(weights); };
    counts_.assign(matrices_of(weights), 0);
    for_each_token(node, [&](int64_t matrix, int64_t, int64_t, int64_t, int64_t) {
        if (exists(matrix)) {
            ++counts_[matrix];
        }
    });

    ends_.clear();
    int64_t next = 0;
    for (const int64_t count : counts_) {
        ends_.push_back(std::exchange(next, next + count));
    }

    const size_t stride = token_bytes(kernel, weights.ne[0]);
    for_each_token(node, [&](int64_t matrix, int64_t row, int64_t i1, int64_t i2, int64_t i3) {
        float * result = row_at(*output.result, i1, i2, i3);
        const float * operand = output.epilogue == Epilogue::add ? row_at(*output.operand, i1, i2, i3) : result;
        tokens_[exists(matrix) ? ends_[matrix]++ : next++] = {activations() + row * stride, result, operand};
    });
}

// The strips are prefetched a window at a time: each strip of a window takes its share of every stream of the next.
void MatmulRunner::multiply(int thread, const ggml_tensor & weights, const MatmulOutput & output,
                            const StripKernel & kernel) {
    const size_t row_bytes = weights.nb[1];
    const size_t strip_bytes = tasks_.strip_rows() * row_bytes;
    int64_t window = 1;
    while (window * strip_bytes < window_bytes && 8 * window <= tasks_.tasks_per_thread()) {
        window *= 2;
    }
    MatmulTasks::Cursor cursor(tasks_, thread);
    for (int64_t number = cursor.take(); number >= 0; number = cursor.take()) {
        const MatmulTasks::Task task = tasks_[number];
        const int64_t place = number & (window - 1);
        const int64_t next_window = number - place + window;
        const MatmulTasks::Task next = cursor.expects(next_window) ? tasks_[next_window] : task;
        const auto multiply_strip = [&](const ggml_tensor & matrices, size_t skipped_rows, Epilogue epilogue) {
            const char * ahead = matrix_at(matrices, next.matrix) + (skipped_rows + next.first_row) * row_bytes;
            const Lookahead lookahead =
                cursor.expects(next_window)
                    ? Lookahead{ahead + place * strip_bytes / prefetch_streams, window * strip_bytes / prefetch_streams}
                    : Lookahead{ahead, strip_bytes / prefetch_streams};
            kernel.multiply({matrix_at(matrices, task.matrix) + skipped_rows * row_bytes, row_bytes, task.end_row,
                             weights.ne[0], task.first_row, &tokens_[task.first_token], task.tokens, epilogue,
                             lookahead});
        };
        if (output.epilogue == Epilogue::swiglu) { // The gate goes to the result, where the epilogue finds it.
            multiply_strip(weights, 0, Epilogue::none);
            multiply_strip(*output.operand, output.operand == &weights ? output.result->ne[0] : 0, output.epilogue);
        } else {
            multiply_strip(weights, 0, output.epilogue);
        }
    }
}

} // namespace ggml_paged
