// Prints one line of JSON with the name, the number of SMs and the read bandwidth of CUDA device 0. Decode is bound by
// memory, so that bandwidth is its ceiling.
#include "cpp/attention/gpu/device.h"
#include "cpp/common/error.h"

#include <algorithm>
#include <chrono>
#include <iostream>

using namespace ggml_paged;

namespace {

void run(size_t bytes) {
    constexpr int rounds = 5;
    constexpr int reads = 8;
    const gpu::DeviceGuard device_guard(0);
    const gpu::Memory memory(bytes);
    double best = 0;
    for (int round = 0; round < rounds; ++round) {
        const auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < reads; ++i) {
            gpu::runtime().read(memory.as<void>(), bytes, nullptr);
        }
        gpu::runtime().wait(nullptr);
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        best = std::max(best, static_cast<double>(reads * bytes) / taken.count());
    }
    const gpu::DeviceInfo info = gpu::runtime().describe();
    std::cout << R"({"name": ")" << info.name << R"(", "multiprocessors": )" << info.multiprocessors
              << R"(, "gb_per_second": )" << best / 1e9 << "}\n";
}

} // namespace

int main(int argc, char ** argv) {
    if (argc != 2) {
        std::cerr << "expected the number of bytes to read\n";
        return 2;
    }
    if (guard([&] { run(std::stoull(argv[1])); }) != GGML_PAGED_OK) {
        std::cerr << ggml_paged_last_error() << "\n";
        return 1;
    }
    return 0;
}
