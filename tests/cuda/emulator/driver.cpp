#include "driver.h"

#include "block.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <map>
#include <mutex>

namespace {

constexpr int card_count = std::size(twin::cards);
constexpr size_t card_bytes = size_t{16} << 30;

thread_local int card_in_use = 0;
thread_local bool capturing = false;
thread_local std::string last_error;

cudaError_t failure(std::string text, cudaError_t error = cudaErrorUnknown) {
    last_error = std::move(text);
    return error;
}

cudaError_t outside_capture() {
    return capturing ? failure("only launches may be captured") : cudaSuccess;
}

// Raises the current card's limit for a kernel to at least `bytes`, and returns it.
size_t shared_limit(const void * function, size_t bytes) {
    static std::mutex mutex;
    static std::map<std::pair<int, const void *>, size_t> limits;
    const std::scoped_lock lock(mutex);
    size_t & limit = limits[{card_in_use, function}];
    return limit = std::max(limit, bytes);
}

} // namespace

namespace twin {

std::string pci_bus_id(int card) {
    return "0000:0" + std::to_string(card + 1) + ":00.0";
}

Card current_device() {
    static const bool all_hopper = std::getenv("EMULATOR_HOPPER") != nullptr;
    const Card & card = cards[card_in_use];
    return all_hopper ? Card{card.name, 90, card.multiprocessors, hopper_shared_bytes} : card;
}

bool Capture::record(const std::function<bool(Capture *)> & launches) {
    launches_.clear();
    capturing = true;
    const bool recorded = launches(this);
    capturing = false;
    return recorded;
}

bool Capture::replay() const {
    return std::all_of(launches_.begin(), launches_.end(), [](const auto & launch) { return launch(); });
}

cudaError_t allow_shared_bytes(const void * function, size_t bytes) {
    if (bytes > current_device().shared_bytes) {
        return failure("the card has less shared memory");
    }
    shared_limit(function, bytes);
    return cudaSuccess;
}

cudaError_t launch(const void * function, const std::function<void()> & kernel, int blocks, int threads,
                   size_t shared_bytes, cudaStream_t stream) {
    if (blocks < 1 || shared_bytes > shared_limit(function, 48 << 10)) {
        return failure("a launch of " + std::to_string(blocks) + " blocks with " + std::to_string(shared_bytes) +
                       " bytes of shared memory is invalid");
    }
    const auto run = [=] {
        last_error = run_launch(kernel, blocks, threads, shared_bytes);
        return last_error.empty();
    };
    if (stream != nullptr) {
        stream->add(run);
        return cudaSuccess;
    }
    return outside_capture() == cudaSuccess && run() ? cudaSuccess : cudaErrorUnknown;
}

} // namespace twin

cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

const char * cudaGetErrorString(cudaError_t) {
    return last_error.c_str();
}

cudaError_t cudaGetDeviceCount(int * count) {
    *count = card_count;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetByPCIBusId(int * card, const char * id) {
    for (*card = 0; *card < card_count; ++*card) {
        if (twin::pci_bus_id(*card) == id) {
            return cudaSuccess;
        }
    }
    return failure("invalid device");
}

cudaError_t cudaGetDevice(int * card) {
    *card = card_in_use;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
    if (card < 0 || card >= card_count) {
        return failure("invalid device");
    }
    card_in_use = card;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp * properties, int card) {
    *properties = {twin::cards[card].name, twin::cards[card].multiprocessors};
    return cudaSuccess;
}

// New memory is NaN, but for the largest pools, whose pages are better left uncommitted.
cudaError_t cudaMalloc(void ** memory, size_t bytes) {
    if (capturing) {
        return outside_capture();
    }
    if (bytes > card_bytes || posix_memalign(memory, 256, bytes) != 0) {
        return failure("out of memory", cudaErrorMemoryAllocation);
    }
    std::memset(*memory, 0xff, std::min(bytes, size_t{64} << 20));
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void ** memory, size_t bytes) {
    return cudaMalloc(memory, bytes);
}

cudaError_t cudaFree(void * memory) {
    std::free(memory);
    return outside_capture();
}

cudaError_t cudaFreeHost(void * memory) {
    return cudaFree(memory);
}

cudaError_t cudaMemcpyAsync(void * to, const void * from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
    std::memcpy(to, from, bytes);
    return outside_capture();
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
    return outside_capture();
}
