#include "scarcity.h"

#include <cstddef>
#include <cstdlib>
#include <new>

namespace {

thread_local int successes_left = -1;
thread_local bool is_lasting = false;

void * allocate(size_t bytes, size_t alignment) {
    const bool fails = successes_left == 0;
    if (successes_left > 0 || (fails && !is_lasting)) {
        --successes_left;
    }
    void * memory = nullptr;
    if (fails || posix_memalign(&memory, alignment, bytes) != 0) {
        throw std::bad_alloc();
    }
    return memory;
}

} // namespace

Scarcity::Scarcity(int successes, bool lasting) {
    successes_left = successes;
    is_lasting = lasting;
}

Scarcity::~Scarcity() {
    successes_left = -1;
}

void * operator new(size_t bytes) {
    return allocate(bytes, alignof(std::max_align_t));
}

// This overload is replaced too, because the `delete` below could not free memory from a sanitizer's version of it.
void * operator new(size_t bytes, const std::nothrow_t &) noexcept {
    return std::malloc(bytes);
}

void * operator new[](size_t bytes, std::align_val_t alignment) {
    return allocate(bytes, static_cast<size_t>(alignment));
}

void operator delete(void * memory) noexcept {
    std::free(memory);
}

void operator delete(void * memory, size_t) noexcept {
    std::free(memory);
}

void operator delete[](void * memory, std::align_val_t) noexcept {
    std::free(memory);
}
