// Fuzzes the prefix store's reader. One cache writes a store, the input damages it, and a second cache reads it.
//
// The second cache must get the right KV or none. The input may also reseal a damaged file with a correct checksum, so
// that the damage reaches the code behind that check. Then any KV will do.
#include "cpp/common/hash.h"
#include "world.h"

#include <fstream>
#include <iterator>
#include <set>

namespace {

namespace fs = std::filesystem;

std::string content_of(const fs::path & path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

void open_store(World & world, const std::string & folder, int64_t bytes) {
    ggml_paged_swap_params swap = world.swap_params();
    swap.store_path = folder.c_str();
    swap.store_bytes = bytes;
    while (world.attempt([&] { return ggml_paged_cache_set_swap(world.cache, &swap); }) != GGML_PAGED_OK) {
    }
}

std::vector<fs::path> write_store(const std::string & folder, const Tokens & tokens, int32_t block_size) {
    Input nothing(nullptr, 0);
    World world(nothing, block_size);
    open_store(world, folder, 1 << 20);
    const ggml_paged_prefix prefix = prefix_of(tokens);
    CHECK_OK(world.append(0, tokens, prefix.length));
    CHECK_OK(ggml_paged_cache_publish(world.cache, 0, &prefix));
    CHECK_OK(ggml_paged_cache_save(world.cache));
    const std::set<fs::path> files(fs::directory_iterator(folder), {});
    return {files.begin(), files.end()};
}

// Damages one file, and returns true if the file was resealed with a correct checksum.
bool damage(Input & input, const std::vector<fs::path> & files) {
    const auto any_file = [&] { return files[input.below(static_cast<int32_t>(files.size()))]; };
    const fs::path path = any_file();
    std::string bytes = content_of(input.one_in(8) ? any_file() : path);
    const size_t at = std::min<size_t>(input.below(256), bytes.size());
    std::string noise(input.below(12), '\0');
    std::generate(noise.begin(), noise.end(), [&] { return static_cast<char>(input.below(256)); });
    bytes.replace(at, input.one_of({noise.size(), size_t{0}, size_t{4}, std::string::npos}), noise);

    uint64_t checksum = 0;
    const bool seals = input.one_in(2) && bytes.size() >= sizeof(checksum);
    if (seals) {
        checksum = ggml_paged::hash_bytes(0, bytes.data(), bytes.size() - sizeof(checksum));
        std::memcpy(&bytes[bytes.size() - sizeof(checksum)], &checksum, sizeof(checksum));
    }
    std::ofstream(path.string() + input.one_of({"", "", "", ".unfini", ".x"}), std::ios::binary) << bytes;
    return seals;
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t * data, size_t size) {
    Input input(data, size);
    const int32_t block_size = input.one_of({4, 8});
    Tokens tokens = some_tokens(input);
    tokens.resize(std::max<size_t>(tokens.size(), block_size));
    const std::string folder = empty_folder();
    const std::vector<fs::path> files = write_store(folder, tokens, block_size);
    const int32_t damages = input.below(5);
    bool sealed = false;
    for (int32_t i = 0; i < damages; ++i) {
        sealed |= damage(input, files);
    }

    World world(input, block_size);
    const int64_t store_bytes = input.one_of({1 << 20, 300});
    open_store(world, folder, store_bytes);
    const ggml_paged_prefix prefix = prefix_of(tokens);
    int32_t length = 0;
    while (world.attempt([&] { return ggml_paged_cache_attach(world.cache, 0, &prefix, &length); }) != GGML_PAGED_OK) {
    }
    CHECK(damages > 0 || store_bytes == 300 || length == prefix.length / block_size * block_size);
    if (!sealed) {
        world.check_reads(0, {tokens.begin(), tokens.begin() + length});
    }
    return 0;
}
