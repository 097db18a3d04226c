#include "cpp/common/sha256.h"

#include <cmath>

namespace ggml_paged {
namespace {

using Words = std::array<uint32_t, 64>;
using State = std::array<uint32_t, 8>;

// The standard's constants are the first 32 fractional bits of the square roots and cube roots of the first primes.
Words fractions_of_prime_roots(double degree) {
    Words words{};
    for (uint32_t number = 2, found = 0; found < words.size(); ++number) {
        uint32_t divisor = 2;
        while (number % divisor != 0) {
            ++divisor;
        }
        if (divisor == number) {
            const double root = std::pow(number, 1 / degree);
            words[found++] = static_cast<uint32_t>(std::ldexp(root - std::floor(root), 32));
        }
    }
    return words;
}

uint32_t rotate(uint32_t word, int bits) {
    return word >> bits | word << (32 - bits);
}

// Mixes 64 bytes of the message into the state.
void compress(State & state, const char * bytes) {
    static const Words round_constants = fractions_of_prime_roots(3);
    Words schedule{};
    for (int i = 0; i < 64; ++i) {
        schedule[i / 4] = schedule[i / 4] << 8 | static_cast<uint8_t>(bytes[i]);
    }
    for (int i = 16; i < 64; ++i) {
        const uint32_t early = schedule[i - 15];
        const uint32_t late = schedule[i - 2];
        schedule[i] = schedule[i - 16] + (rotate(early, 7) ^ rotate(early, 18) ^ early >> 3) + schedule[i - 7] +
                      (rotate(late, 17) ^ rotate(late, 19) ^ late >> 10);
    }
    State working = state;
    for (int i = 0; i < 64; ++i) {
        const auto [a, b, c, d, e, f, g, h] = working;
        const uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) +
                               round_constants[i] + schedule[i];
        const uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
        working = {first + second, a, b, c, d + first, e, f, g};
    }
    for (size_t i = 0; i < state.size(); ++i) {
        state[i] += working[i];
    }
}

} // namespace

Digest sha256(std::string message) {
    const uint64_t bits = uint64_t{8} * message.size();
    message.push_back('\x80');
    message.resize((message.size() + 8 + 63) / 64 * 64);
    for (size_t i = 0; i < 8; ++i) {
        message[message.size() - 1 - i] = static_cast<char>(bits >> 8 * i);
    }
    static const Words initial = fractions_of_prime_roots(2);
    State state = {initial[0], initial[1], initial[2], initial[3], initial[4], initial[5], initial[6], initial[7]};
    for (size_t at = 0; at < message.size(); at += 64) {
        compress(state, &message[at]);
    }
    Digest digest{};
    for (size_t i = 0; i < digest.size(); ++i) {
        digest[i] = static_cast<char>(state[i / 4] >> (24 - 8 * (i % 4)));
    }
    return digest;
}

} // namespace ggml_paged
