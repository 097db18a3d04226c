#include "cpp/matmul/cpu/runner.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {
namespace {

// A fused matmul keeps its MatmulOutput in its op_params, just before the tag. ggml leaves zeros there.
constexpr size_t output_offset = GGML_PAGED_CPU_TAG_OFFSET - sizeof(MatmulOutput);

template <typename Value>
Value op_param(const ggml_tensor & node, size_t offset) {
    Value value;
    std::memcpy(&value, reinterpret_cast<const char *>(node.op_params) + offset, sizeof(value));
    return value;
}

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
    return reinterpret_cast<float *>(static_cast<char *>(t.data) + i1 % t.ne[1] * t.nb[1] + i2 % t.ne[2] * t.nb[2] +
                                     i3 % t.ne[3] * t.nb[3]);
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
    ends_.reserve(matrices_of(weights));
    blocks_.reserve(matrices_of(weights) + ggml_nrows(&node) / max_strip_tokens);
    const auto run = [](const ggml_paged_cpu_thread * thread, const ggml_tensor * tagged, void * runner) {
        static_cast<MatmulRunner *>(runner)->compute(*thread, *tagged);
    };
    write_tag(node, {run, this});
}

bool MatmulRunner::has_tagged(const ggml_tensor & node) const {
    return op_param<ggml_paged_cpu_tag>(node, GGML_PAGED_CPU_TAG_OFFSET).data == this && is_matmul(node);
}

void MatmulRunner::set_output(ggml_tensor & node, const MatmulOutput & output) {
    std::memcpy(reinterpret_cast<char *>(node.op_params) + output_offset, &output, sizeof(output));
}

void MatmulRunner::compute(const ggml_paged_cpu_thread & thread, const ggml_tensor & node) {
    const ggml_tensor & weights = *node.src[0];
    const WeightFormat * format = format_of(formats_, weights);
    if (format == nullptr) { // With several back ends, ggml's scheduler may have put a copy in place of the weights.
        compute_untagged(thread, node, false);
        return;
    }
    const StripKernel & kernel = format->kernel_for(tokens_per_matrix(node));
    const auto fused = op_param<MatmulOutput>(node, output_offset);
    const MatmulOutput output = fused.result != nullptr ? fused : MatmulOutput{Epilogue::none, &node, &node};
    if (thread.index == 0) {
        ++runs_;
        fused_runs_ += output.epilogue != Epilogue::none ? 1 : 0;
        group_tokens(node, output, kernel);
        const auto tasks = static_cast<int64_t>(blocks_.size()) * ceil_div<int64_t>(weights.ne[1], kernel.strip_rows);
        queue_count_ = std::min(thread.count, max_threads);
        for (int i = 0; i < queue_count_; ++i) {
            queues_[i].next.store(tasks * i / queue_count_, std::memory_order_relaxed);
            queues_[i].end = tasks * (i + 1) / queue_count_;
        }
    }
    quantise(thread, *node.src[1], kernel);
    thread.wait(&thread);
    multiply(thread, weights, kernel, output.epilogue);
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

// Sorts the tokens by matrix, with a counting sort. A token that is routed to no expert gets a row of zeros.
void MatmulRunner::group_tokens(const ggml_tensor & node, const MatmulOutput & output, const StripKernel & kernel) {
    const ggml_tensor & weights = *node.src[0];
    const auto exists = [&](int64_t matrix) { return matrix >= 0 && matrix < matrices_of(weights); };
    ends_.assign(matrices_of(weights), 0);
    for_each_token(node, [&](int64_t matrix, int64_t, int64_t i1, int64_t i2, int64_t i3) {
        if (exists(matrix)) {
            ++ends_[matrix];
        } else {
            std::fill_n(row_at(node, i1, i2, i3), node.ne[0], 0.0F);
        }
    });

    blocks_.clear();
    int64_t first = 0;
    for (int64_t matrix = 0; matrix < matrices_of(weights); ++matrix) {
        const char * data = static_cast<const char *>(weights.data) + matrix % weights.ne[2] * weights.nb[2] +
                            matrix / weights.ne[2] * weights.nb[3];
        int64_t left = std::exchange(ends_[matrix], first);
        for (int64_t blocks = ceil_div<int64_t>(left, max_strip_tokens); blocks > 0; --blocks) {
            const int64_t count = ceil_div(left, blocks);
            blocks_.push_back({data, &tokens_[first], static_cast<int32_t>(count)});
            first += count;
            left -= count;
        }
    }

    const size_t stride = token_bytes(kernel, weights.ne[0]);
    for_each_token(node, [&](int64_t matrix, int64_t row, int64_t i1, int64_t i2, int64_t i3) {
        if (exists(matrix)) {
            tokens_[ends_[matrix]++] = {activations() + row * stride, row_at(*output.result, i1, i2, i3),
                                        row_at(*output.operand, i1, i2, i3)};
        }
    });
}

// Takes a quarter of the tasks left in the thread's own queue, or else in another thread's. Returns an empty range when
// all queues are empty.
MatmulRunner::Tasks MatmulRunner::claim(const ggml_paged_cpu_thread & thread, int & emptied_queues) {
    for (; emptied_queues < queue_count_; ++emptied_queues) {
        TaskQueue & queue = queues_[(thread.index + emptied_queues) % queue_count_];
        if (const int64_t left = queue.end - queue.next.load(std::memory_order_relaxed); left > 0) {
            const int64_t count = ceil_div<int64_t>(left, 4);
            if (const int64_t first = queue.next.fetch_add(count, std::memory_order_relaxed); first < queue.end) {
                return {first, std::min(first + count, queue.end)};
            }
        }
    }
    return {};
}

void MatmulRunner::multiply(const ggml_paged_cpu_thread & thread, const ggml_tensor & weights,
                            const StripKernel & kernel, Epilogue epilogue) {
    const int64_t strips = ceil_div<int64_t>(weights.ne[1], kernel.strip_rows);
    int emptied_queues = 0;
    for (Tasks tasks = claim(thread, emptied_queues); tasks.first < tasks.end;) {
        const int64_t task = tasks.first++;
        if (tasks.first == tasks.end) { // The next task is claimed early, so that the kernel can prefetch its weights.
            tasks = claim(thread, emptied_queues);
        }
        const int64_t next = tasks.first < tasks.end ? tasks.first : task;
        const char * ahead = blocks_[next / strips].weights + next % strips * kernel.strip_rows * weights.nb[1];
        const TokenBlock & block = blocks_[task / strips];
        kernel.multiply({block.weights, weights.nb[1], weights.ne[1], weights.ne[0], task % strips * kernel.strip_rows,
                         block.tokens, block.count, epilogue, ahead});
    }
}

} // namespace ggml_paged
