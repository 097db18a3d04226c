// Divides a matmul's work among threads. A task multiplies a strip of rows by a block of tokens.
#pragma once

#include "cpp/common/export.h"
#include "cpp/common/threads.h"
#include "cpp/matmul/cpu/kernel.h"

#include <array>
#include <atomic>
#include <vector>

namespace ggml_paged {

class GGML_PAGED_CLASS_API MatmulTasks {
public:
    // The tokens of all matrices are numbered in the order of the matrices.
    struct Task {
        int64_t matrix;
        int64_t first_row;
        int64_t end_row;
        int64_t first_token;
        int32_t tokens;
    };

    // The tasks of one thread: first its own, in order, and then some of slower threads'.
    class GGML_PAGED_CLASS_API Cursor {
    public:
        Cursor(MatmulTasks & tasks, int thread) : tasks_(tasks), thread_(thread) {}

        // Takes a task, and returns its number, or -1 if none is left for this thread.
        int64_t take();

        // True if the queue that the last task came from has this later one too. A thread prefetches such tasks without
        // reserving them, for another thread may have nothing to do.
        bool expects(int64_t task) const { return task < queue_end_; }

    private:
        MatmulTasks & tasks_;
        int thread_;
        int distance_ = 0; // The thread takes from the queue of the thread that is this far after it.
        int64_t next_ = 0;
        int64_t end_ = 0;
        int64_t queue_end_ = 0;
    };

    // Allocates what divide() needs for up to this many tokens in all.
    void reserve(int64_t tokens);

    // Gives each thread an equal share of the work. `tokens` has the number of tokens for each matrix of `rows` rows.
    // Unless `steals` is set, a thread computes only its share.
    void divide(const StripKernel & kernel, int64_t rows, const std::vector<int64_t> & tokens, int threads,
                bool steals);

    Task operator[](int64_t task) const;

    int64_t strip_rows() const { return strip_rows_; }
    int64_t tasks_per_thread() const { return static_cast<int64_t>(blocks_.size()) * strips_ / threads_; }

    // Returns an estimate of a task's time. Reading and unpacking a row takes about as long as multiplying 3 tokens.
    static int64_t cost_of(int64_t rows, int64_t tokens) { return rows * (3 + tokens); }

private:
    struct TokenBlock {
        int64_t matrix;
        int64_t first;
        int32_t count;
    };

    struct alignas(64) Queue {
        std::atomic<int64_t> next;
        int64_t end;
    };

    int64_t choose_sizes(const StripKernel & kernel, const std::vector<int64_t> & tokens);
    void fill_queues();

    std::array<Queue, max_threads> queues_{};
    std::vector<TokenBlock> blocks_;
    int64_t rows_ = 0;
    int64_t strip_rows_ = 0;
    int64_t strips_ = 0;
    int threads_ = 0;
    bool steals_ = false;
};

} // namespace ggml_paged
