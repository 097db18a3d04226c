// A test makes millions of switches, and swapcontext makes a system call for each. So ucontext only sets up the stack.
#include "fiber.h"

#include <ucontext.h>

// These functions must be opaque. Otherwise GCC sees which registers a switch leaves alone, and keeps values in them
// while other fibers run.
#if __has_attribute(noipa)
#define EMULATOR_OPAQUE __attribute__((noipa))
#else
#define EMULATOR_OPAQUE __attribute__((noinline))
#endif

namespace emulator {
namespace {

// __builtin_setjmp and __builtin_longjmp may not be in the same function.
[[noreturn]] EMULATOR_OPAQUE void jump(void ** to) {
    __builtin_longjmp(to, 1);
}

EMULATOR_OPAQUE void switch_context(void ** from, void ** to) {
    if (__builtin_setjmp(from) == 0) {
        jump(to);
    }
}

EMULATOR_OPAQUE void enter(void ** from, const ucontext_t & to) {
    if (__builtin_setjmp(from) == 0) {
        setcontext(&to);
    }
}

} // namespace

Fiber::Fiber(void (*body)()) : body_(body) {
    constexpr size_t stack_bytes = size_t{256} << 10;
    stack_.reset(new char[stack_bytes]);
    ucontext_t first;
    getcontext(&first);
    first.uc_stack.ss_sp = stack_.get();
    first.uc_stack.ss_size = stack_bytes;
    first.uc_link = nullptr;
    makecontext(&first, start, 0);
    running_ = this;
    enter(caller_, first);
}

void Fiber::start() {
    yield();
    running_->body_();
}

void Fiber::resume() {
    running_ = this;
    switch_context(caller_, context_);
}

void Fiber::yield() {
    switch_context(running_->context_, caller_);
}

} // namespace emulator
