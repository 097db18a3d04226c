// A fiber is a function with a stack of its own, which can yield and be resumed.
#pragma once

#include <memory>

namespace emulator {

class Fiber {
public:
    // `body` starts at the first resume, and must never return.
    explicit Fiber(void (*body)());

    void resume();

    // Returns from the running fiber to the caller of `resume`.
    static void yield();

private:
    using Context = void * [5];

    static void start();

    static inline Context caller_;
    static inline Fiber * running_;

    Context context_;
    void (*body_)();
    std::unique_ptr<char[]> stack_;
};

} // namespace emulator
