#include "cpp/cache/swap/store.h"

#include "cpp/common/error.h"
#include "cpp/common/file.h"
#include "cpp/common/hash.h"

#include <algorithm>
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <tuple>
#include <vector>

namespace ggml_paged {
namespace {

namespace fs = std::filesystem;

constexpr char magic[] = "GGMLPAGE";
constexpr uint32_t format_version = 1;

// In a file, the header is followed by the model's id, the prefix's key, the KV, and a checksum of all of those.
struct Header {
    char magic[8];
    uint32_t version;
    uint32_t model_bytes;
    uint64_t key_bytes;
    uint64_t content_bytes;
};

// A block's file is named MODEL-PREFIX.kv, where each of the two hashes has 16 hexadecimal digits.
constexpr size_t name_length = 16 + 1 + 16 + 3;

std::string hexadecimal(uint64_t value) {
    char digits[17];
    std::snprintf(digits, sizeof(digits), "%016" PRIx64, value);
    return digits;
}

std::string tag_of(const std::string & model, size_t block_bytes) {
    return hexadecimal(hash_bytes(block_bytes, model.data(), model.size()));
}

// True if the name is that of a block's file, finished or not.
bool is_block_file(const std::string & name) {
    const bool is_unfinished = name.size() == name_length + temporary_suffix_length && name[name_length] == '.';
    return (name.size() == name_length || is_unfinished) && name.find_first_not_of("0123456789abcdef") == 16 &&
           name[16] == '-' && name.find_first_not_of("0123456789abcdef", 17) == 33 && name.compare(33, 3, ".kv") == 0;
}

void require_private(const fs::path & folder) {
    std::error_code error;
    const bool is_private = make_private_folder(folder, error);
    if (error) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "cannot make the prefix store ", folder, ": ", error.message());
    }
    if (!is_private) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the prefix store ", folder,
             " must be a folder of your own that others cannot write to: name a new one");
    }
}

// An unfinished file is abandoned if no writer holds its lock. A new, empty file is spared, because its writer may be
// about to lock it.
bool remove_if_abandoned(const fs::path & path, int64_t bytes, fs::file_time_type written) {
    if (bytes == 0 && written > fs::file_time_type::clock::now() - std::chrono::minutes(1)) {
        return false;
    }
    return remove_if_unlocked(path);
}

// Returns why the file's bytes cannot be trusted, or null if they can.
const char * fault_in(const std::string & file, const std::string & model, size_t block_bytes) {
    Header header{};
    uint64_t checksum = 0;
    if (file.size() < sizeof(header) + sizeof(checksum)) {
        return "it is cut short";
    }
    std::memcpy(&header, file.data(), sizeof(header));
    const size_t body = file.size() - sizeof(checksum);
    std::memcpy(&checksum, &file[body], sizeof(checksum));
    if (std::memcmp(header.magic, magic, sizeof(header.magic)) != 0) {
        return "it is damaged";
    }
    if (header.version != format_version) {
        return "it is of another version";
    }
    if (header.key_bytes > body || header.content_bytes > body ||
        sizeof(header) + header.model_bytes + header.key_bytes + header.content_bytes != body) {
        return "it is cut short";
    }
    if (checksum != hash_bytes(0, file.data(), body)) {
        return "it is damaged";
    }
    const bool same_model = file.compare(sizeof(header), header.model_bytes, model) == 0;
    return same_model && header.content_bytes == block_bytes ? nullptr : "it is from another model";
}

} // namespace

// A folder that cannot be read holds nothing. Opening the store reports why.
bool store_holds(const fs::path & folder, const std::string & model, size_t block_bytes) {
    const std::string tag = tag_of(model, block_bytes);
    bool found = false;
    const std::error_code error = for_each_name_in(folder, [&](const std::string & name) {
        found |= name.size() == name_length && name.compare(0, tag.size(), tag) == 0;
    });
    return found && !error;
}

Store::Store(const fs::path & folder, int64_t max_bytes, std::string model, size_t block_bytes)
    : folder_(fs::absolute(folder.has_filename() ? folder : folder.parent_path())), max_bytes_(max_bytes),
      model_(std::move(model)), block_bytes_(block_bytes), model_tag_(tag_of(model_, block_bytes)) {
    require_private(folder_);
    scan();
    evict_down_to(max_bytes_);
}

// Lists the folder's files in LRU order, and removes abandoned writes.
void Store::scan() {
    std::vector<std::tuple<fs::file_time_type, std::string, int64_t>> found;
    bool any_for_this_model = false;
    const std::error_code listing_error = for_each_name_in(folder_, [&](const std::string & name) {
        const fs::path path = folder_ / name;
        std::error_code error;
        const fs::file_time_type written = fs::last_write_time(path, error);
        const auto bytes = static_cast<int64_t>(fs::file_size(path, error));
        if (error || !is_block_file(name)) {
            return;
        }
        if (name.size() == name_length) {
            found.emplace_back(written, name, bytes);
            any_for_this_model |= name.compare(0, model_tag_.size(), model_tag_) == 0;
        } else if (remove_if_abandoned(path, bytes, written)) {
            warnings_.push_back("the prefix store " + folder_.string() + " held a write that was never finished");
        }
    });
    if (listing_error) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "cannot read the prefix store ", folder_, ": ", listing_error.message());
    }
    std::sort(found.begin(), found.end());
    for (const auto & [written, name, bytes] : found) {
        files_.add({name, {}, bytes});
    }
    if (!found.empty() && !any_for_this_model) {
        warnings_.push_back("the prefix store " + folder_.string() +
                            " is from another model, KV type, block size or mode");
    }
}

int64_t Store::file_bytes(size_t key_bytes) const {
    return static_cast<int64_t>(sizeof(Header) + model_.size() + key_bytes + block_bytes_ + sizeof(uint64_t));
}

// The next process reads the LRU order from the files' modification times. They are set explicitly, because the file
// system's own timestamps are too coarse for that.
bool Store::touch(uint64_t hash) {
    const std::string name = name_of(hash);
    if (files_.use(name) == nullptr) {
        return false;
    }
    std::error_code error;
    fs::last_write_time(folder_ / name, fs::file_time_type::clock::now(), error);
    return error != std::errc::no_such_file_or_directory;
}

// The file is not synced to disk: if a power cut damages it, its checksum shows that.
void Store::write(uint64_t hash, const std::string & key, const std::string & content) {
    Header header = {{}, format_version, static_cast<uint32_t>(model_.size()), key.size(), content.size()};
    std::memcpy(header.magic, magic, sizeof(header.magic));
    std::string file(reinterpret_cast<const char *>(&header), sizeof(header));
    file.append(model_).append(key).append(content);
    const uint64_t checksum = hash_bytes(0, file.data(), file.size());
    file.append(reinterpret_cast<const char *>(&checksum), sizeof(checksum));
    const auto bytes = static_cast<int64_t>(file.size());
    if (bytes > max_bytes_) {
        fail(GGML_PAGED_TOO_LARGE, "the prefix store may hold ", max_bytes_, " bytes, which is less than a block");
    }
    evict_down_to(max_bytes_ - bytes);

    if (const std::error_code error = write_file_atomically(folder_ / name_of(hash), file)) {
        fail(GGML_PAGED_INTERNAL, "cannot write to the prefix store ", folder_, ": ", error.message());
    }
    files_.add({name_of(hash), {}, bytes});
}

std::optional<std::string> Store::read(uint64_t hash, const std::string & key) {
    const std::string name = name_of(hash);
    const fs::path path = folder_ / name;
    if (files_.use(name) == nullptr) {
        return std::nullopt;
    }
    // Read one byte more than the file should have, so that a longer file is noticed.
    const std::optional<std::string> bytes = read_file(path, file_bytes(key.size()) + 1);
    if (!bytes) { // Another process has evicted the file.
        files_.remove(name);
        return std::nullopt;
    }
    const std::string & file = *bytes;
    if (const char * fault = fault_in(file, model_, block_bytes_)) {
        remove(name);
        fail(GGML_PAGED_INTERNAL, "cannot use ", path, ": ", fault);
    }
    const size_t key_at = sizeof(Header) + model_.size();
    const size_t content_at = file.size() - sizeof(uint64_t) - block_bytes_;
    if (file.compare(key_at, content_at - key_at, key) != 0) { // Another prefix has the same hash.
        remove(name);
        return std::nullopt;
    }
    touch(hash);
    return file.substr(content_at, block_bytes_);
}

// Evicts the least recently used files until the rest take at most `bytes`.
void Store::evict_down_to(int64_t bytes) {
    while (files_.bytes() > bytes) {
        remove(std::string(files_.entries().front().key));
    }
}

void Store::remove(const std::string & name) {
    std::remove((folder_ / name).c_str());
    files_.remove(name);
}

std::string Store::name_of(uint64_t hash) const {
    return model_tag_ + "-" + hexadecimal(hash) + ".kv";
}

} // namespace ggml_paged
