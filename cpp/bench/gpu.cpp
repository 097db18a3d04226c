// Prints one line of JSON with the name, the number of SMs and the read bandwidth of CUDA device 0. Decode is bound by
// memory, so that bandwidth is its ceiling.
#include "cpp/attention/gpu/device.h"
#include "cpp/bench/program.h"
#include "cpp/common/stopwatch.h"

#include <algorithm>

using namespace ggml_paged;

namespace {

void run(const std::vector<std::string> & arguments) {
    if (arguments.size() != 1) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "expected the number of bytes to read");
    }
    const size_t bytes = std::stoull(arguments[0]);
    constexpr int rounds = 5;
    constexpr int reads = 8;
    const gpu::DeviceGuard device_guard(0);
    const gpu::Memory memory(bytes);
    double best = 0;
    for (int round = 0; round < rounds; ++round) {
        const double start = now_in_seconds();
        for (int i = 0; i < reads; ++i) {
            gpu::runtime().read(memory.as<void>(), bytes, nullptr);
        }
        gpu::runtime().wait(nullptr);
        best = std::max(best, static_cast<double>(reads * bytes) / (now_in_seconds() - start));
    }
    const gpu::DeviceInfo info = gpu::runtime().describe();
    std::cout << R"({"name": ")" << info.name << R"(", "multiprocessors": )" << info.multiprocessors
              << R"(, "gb_per_second": )" << best / 1e9 << "}\n";
}

} // namespace

int main(int argc, char ** argv) {
    return run_program(run, argc, argv);
}
