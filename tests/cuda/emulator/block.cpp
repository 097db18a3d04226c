#include "block.h"

#include "fiber.h"
#include "report.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <string_view>
#include <vector>

namespace emulator {

Position position;

namespace {

// A value with every bit set is NaN in f16, bf16 and f32.
constexpr int not_a_number = 0xff;

struct Copy {
    void * to;
    const void * from; // null: zeros
    size_t bytes;
    size_t group;
};

// Says why a thread yielded.
struct Stop {
    enum class Kind : uint8_t { warp, block, end };

    Kind kind;
    void (*operation)(const Lanes &);
    int line;

    bool operator!=(const Stop & other) const {
        return kind != other.kind || operation != other.operation || line != other.line;
    }
};

void thread_body();

struct Thread {
    Fiber fiber{thread_body};
    Stop stop{};
    void * operands = nullptr;
    std::deque<Copy> copies;
    size_t groups = 0;
};

struct Launch {
    const std::function<void()> * kernel;
    size_t shared_bytes;
    std::string omitted_file;
    int omitted_line;
    std::string fault;
    std::map<std::pair<Work, int>, int64_t> work; // [kind, warp]
};

std::deque<Thread> threads;
Launch launch;
std::minstd_rand random; // NOLINT(bugprone-random-generator-seed): a failure must repeat

Thread & this_thread() {
    return threads[position.thread];
}

void stop(const Stop & why) {
    this_thread().stop = why;
    Fiber::yield();
}

void fault(const char * what) {
    if (launch.fault.empty()) {
        launch.fault = std::string(what) + ", in block " + std::to_string(position.block);
    }
}

void thread_body() {
    while (true) {
        (*launch.kernel)();
        if (!this_thread().copies.empty()) {
            fault("a thread ended with a copy in flight");
        }
        stop({Stop::Kind::end, nullptr, 0});
    }
}

std::vector<int> shuffled(int count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    return order;
}

// Runs a warp until it reaches a barrier of the whole thread block, or the kernel's end.
Stop run_warp(int warp) {
    Lanes operands;
    while (true) {
        const unsigned first = random();
        const unsigned odd_step = first >> 8 | 1;
        Stop stop{};
        for (unsigned i = 0; i < warp_size; ++i) {
            const int lane = static_cast<int>((first + i * odd_step) % warp_size);
            position.thread = warp * warp_size + lane;
            Thread & thread = this_thread();
            thread.fiber.resume();
            operands[lane] = thread.operands;
            if (i > 0 && thread.stop != stop) {
                fault("the lanes of a warp wait in different places");
            }
            stop = thread.stop;
        }
        if (stop.kind != Stop::Kind::warp || !launch.fault.empty()) {
            return stop;
        }
        stop.operation(operands);
    }
}

void run_block(int warps) {
    const std::unique_ptr<char[]> shared(new char[launch.shared_bytes]);
    std::memset(shared.get(), not_a_number, launch.shared_bytes);
    position.shared = shared.get();
    for (Stop stop{}; stop.kind != Stop::Kind::end && launch.fault.empty();) {
        const std::vector<int> order = shuffled(warps);
        stop = run_warp(order[0]);
        for (int i = 1; i < warps && launch.fault.empty(); ++i) {
            if (run_warp(order[i]) != stop) {
                fault("the warps of a block wait in different places");
            }
        }
    }
}

} // namespace

std::string run_launch(const std::function<void()> & kernel, int blocks, int threads_each, size_t shared_bytes) {
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    launch = {&kernel, shared_bytes, "", 0, "", {}};
    if (const char * omitted = std::getenv("EMULATOR_OMIT")) {
        const std::string site = omitted;
        launch.omitted_file = site.substr(0, site.find(':'));
        launch.omitted_line = std::stoi(site.substr(site.find(':') + 1));
    }
    random.seed(); // NOLINT(bugprone-random-generator-seed)
    while (threads.size() < static_cast<size_t>(threads_each)) {
        threads.emplace_back();
    }
    position.blocks = blocks;
    for (const int block : shuffled(blocks)) {
        position.block = block;
        run_block(threads_each / warp_size);
        if (!launch.fault.empty()) {
            threads.clear(); // The fibers stopped in the middle of the kernel, and cannot be reused.
            break;
        }
    }
    constexpr const char * names[] = {"MMAs in f32", "MMAs in f16", "block barriers"};
    for (const auto & [key, times] : launch.work) {
        count(names[static_cast<int>(key.first)] + (" of warp " + std::to_string(key.second)), times);
    }
    return launch.fault;
}

void count_in_warp(Work work) {
    if (position.thread % warp_size == 0) {
        ++launch.work[{work, position.thread / warp_size}];
    }
}

void run_in_warp(void (*operation)(const Lanes &), void * operands) {
    this_thread().operands = operands;
    stop({Stop::Kind::warp, operation, 0});
}

bool is_omitted(Site site) {
    return site.line == launch.omitted_line && std::strstr(site.file, launch.omitted_file.c_str()) != nullptr;
}

void warp_barrier(Site site) {
    if (!is_omitted(site)) {
        stop({Stop::Kind::warp, [](const Lanes &) {}, site.line});
    }
}

void block_barrier(Site site) {
    if (!is_omitted(site)) {
        count_in_warp(Work::block_barrier);
        stop({Stop::Kind::block, nullptr, site.line});
    }
}

void check_shared(const void * address, size_t bytes) {
    const size_t offset = reinterpret_cast<size_t>(address) - reinterpret_cast<size_t>(position.shared);
    if (offset >= launch.shared_bytes || bytes > launch.shared_bytes - offset || offset % bytes != 0) {
        fault("an address in shared memory is out of range or misaligned");
        stop({Stop::Kind::end, nullptr, 0});
    }
}

void start_copy(void * to, const void * from, size_t bytes, bool present) {
    check_shared(to, bytes);
    if (reinterpret_cast<size_t>(from) % bytes != 0) {
        fault("the source of a copy is misaligned");
    }
    std::memset(to, not_a_number, bytes);
    this_thread().copies.push_back({to, present ? from : nullptr, bytes, this_thread().groups});
}

void commit_copies() {
    ++this_thread().groups;
}

void wait_for_copies(size_t pending, Site site) {
    Thread & thread = this_thread();
    while (!is_omitted(site) && !thread.copies.empty() && thread.copies.front().group + pending < thread.groups) {
        constexpr char zeros[16] = {};
        const Copy & copy = thread.copies.front();
        std::memcpy(copy.to, copy.from != nullptr ? copy.from : zeros, copy.bytes);
        thread.copies.pop_front();
    }
}

} // namespace emulator
