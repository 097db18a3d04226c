// Reads a fuzzer's bytes as a series of choices. Once the bytes run out, every choice is 0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t * data, size_t size);

class Input {
public:
    Input(const uint8_t * data, size_t size) : next_(data), end_(data + size) {}

    bool is_exhausted() const { return next_ == end_; }

    // Returns a number below `limit`, which may be at most 256.
    int32_t below(int32_t limit) { return is_exhausted() ? 0 : *next_++ % limit; }
    bool one_in(int32_t count) { return below(count) == count - 1; }

    template <typename T>
    T one_of(std::initializer_list<T> values) {
        return values.begin()[below(static_cast<int32_t>(values.size()))];
    }

    // Returns `value`, or now and then a number that no caller should pass.
    int32_t or_bad(int32_t value) { return one_in(24) ? one_of({-1, 0, INT32_MIN, INT32_MAX}) : value; }

    // Returns an array's length, or now and then a negative number. A length that is too large could not be detected.
    int32_t or_negative(size_t length) { return one_in(32) ? one_of({-1, INT32_MIN}) : static_cast<int32_t>(length); }

    template <typename T>
    T * or_null(T * pointer) {
        return one_in(40) ? nullptr : pointer;
    }

private:
    const uint8_t * next_;
    const uint8_t * end_;
};
