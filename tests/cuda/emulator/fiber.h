// A stack that can be left and taken up again.
#pragma once

#include <memory>

namespace twin {

class Fiber {
public:
    // `body` starts at the first resume, and must never return.
    explicit Fiber(void (*body)());

    void resume();

    // From inside the fiber: back to whoever resumed it.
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

} // namespace twin
