// Measures elapsed time on a monotonic clock.
#pragma once

#include <chrono>

namespace ggml_paged {

inline double now_in_seconds() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A stopwatch adds the seconds from its construction to its destruction to a total.
class Stopwatch {
public:
    explicit Stopwatch(double & total) : total_(total) {}
    Stopwatch(const Stopwatch &) = delete;
    Stopwatch & operator=(const Stopwatch &) = delete;
    ~Stopwatch() { total_ += now_in_seconds() - start_; }

private:
    double & total_;
    double start_ = now_in_seconds();
};

} // namespace ggml_paged
