#include "cpp/matmul/cpu/tasks.h"

#include "cpp/common/arithmetic.h"

#include <algorithm>

namespace ggml_paged {

void MatmulTasks::reserve(int64_t tokens) {
    blocks_.reserve(tokens);
}

void MatmulTasks::divide(const StripKernel & kernel, int64_t rows, const std::vector<int64_t> & tokens, int threads,
                         bool steals) {
    rows_ = rows;
    threads_ = std::min(threads, max_threads);
    steals_ = steals;
    const int64_t block_tokens = choose_sizes(kernel, tokens);
    blocks_.clear();
    int64_t first = 0;
    for (size_t matrix = 0; matrix < tokens.size(); ++matrix) {
        for (int64_t left = tokens[matrix]; left > 0;) {
            const int64_t count = ceil_div(left, ceil_div(left, block_tokens));
            blocks_.push_back({static_cast<int64_t>(matrix), first, static_cast<int32_t>(count)});
            first += count;
            left -= count;
        }
    }
    fill_queues();
}

// Sets the size of a strip, and returns the most tokens in a block. Smaller tasks divide more evenly, but each reads
// its weights again. So they are chosen only if the thread with the most work then finishes sooner.
int64_t MatmulTasks::choose_sizes(const StripKernel & kernel, const std::vector<int64_t> & tokens) {
    int64_t matrices = 0;
    int64_t all_tokens = 0;
    for (const int64_t count : tokens) {
        matrices += count > 0 ? 1 : 0;
        all_tokens += count;
    }
    const int64_t mean_tokens = matrices > 0 ? ceil_div(all_tokens, matrices) : 1;
    int64_t best_time = INT64_MAX;
    int64_t best_tokens = 0;
    const auto consider = [&](int64_t strip_rows, int64_t block_tokens) {
        const int64_t blocks = ceil_div(mean_tokens, block_tokens);
        const int64_t tasks = matrices * blocks * ceil_div(rows_, strip_rows);
        const int64_t time = ceil_div<int64_t>(tasks, threads_) * cost_of(strip_rows, ceil_div(mean_tokens, blocks));
        if (time < best_time - best_time / 32) {
            best_time = time;
            best_tokens = block_tokens;
            strip_rows_ = strip_rows;
        }
    };
    for (int64_t block_tokens = max_strip_tokens; block_tokens >= 4; block_tokens /= 2) {
        consider(kernel.strip_rows, block_tokens);
    }
    if (kernel.max_direct_tokens > 0) {
        consider(kernel.strip_rows / 2, kernel.max_direct_tokens);
    }
    strips_ = ceil_div(rows_, strip_rows_);
    return best_tokens;
}

// Experts have different numbers of tokens, so the queues are made equal in cost, and not in length.
void MatmulTasks::fill_queues() {
    int64_t total = 0;
    for (const TokenBlock & block : blocks_) {
        total += cost_of(strips_, block.count);
    }
    int thread = 0;
    int64_t begin = 0;
    int64_t earlier = 0;
    const auto end_queue = [&](int64_t end) {
        queues_[thread].next.store(begin, std::memory_order_relaxed);
        queues_[thread++].end = begin = end;
    };
    for (size_t i = 0; i < blocks_.size(); ++i) {
        const int64_t cost = cost_of(1, blocks_[i].count);
        while (thread < threads_ && total * (thread + 1) <= (earlier + strips_ * cost) * threads_) {
            const int64_t share = total * (thread + 1) / threads_ - earlier;
            end_queue(static_cast<int64_t>(i) * strips_ + (share + cost / 2) / cost);
        }
        earlier += strips_ * cost;
    }
    while (thread < threads_) { // There is no task at all.
        end_queue(0);
    }
}

MatmulTasks::Task MatmulTasks::operator[](int64_t task) const {
    const TokenBlock & block = blocks_[task / strips_];
    const int64_t first_row = task % strips_ * strip_rows_;
    return {block.matrix, first_row, std::min(first_row + strip_rows_, rows_), block.first, block.count};
}

// A thread reserves a quarter of what is left in a queue. It steals only from the threads 1, 2, 4 and so on after it,
// because with many threads, reading every queue would take longer than a small matmul.
int64_t MatmulTasks::Cursor::take() {
    const int reach = tasks_.steals_ ? tasks_.threads_ : 1;
    while (next_ >= end_) {
        if (distance_ >= reach) {
            return -1;
        }
        Queue & queue = tasks_.queues_[(thread_ + distance_) % tasks_.threads_];
        if (const int64_t left = queue.end - queue.next.load(std::memory_order_relaxed); left > 0) {
            const auto count = ceil_div<int64_t>(left, 4);
            next_ = queue.next.fetch_add(count, std::memory_order_relaxed);
            end_ = std::min(next_ + count, queue.end);
            queue_end_ = queue.end;
        } else {
            distance_ = std::max(1, 2 * distance_);
        }
    }
    return next_++;
}

} // namespace ggml_paged
