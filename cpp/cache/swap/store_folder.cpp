#include "cpp/cache/swap/store_folder.h"

#include "cpp/common/error.h"
#include "cpp/common/file.h"

#include <algorithm>
#include <chrono>
#include <string_view>
#include <tuple>
#include <vector>

namespace ggml_paged {
namespace {

namespace fs = std::filesystem;

// In a pattern, # stands for a hexadecimal digit.
bool matches(std::string_view name, std::string_view pattern) {
    return std::equal(name.begin(), name.end(), pattern.begin(), pattern.end(), [](char got, char wanted) {
        return wanted == '#' ? (got >= '0' && got <= '9') || (got >= 'a' && got <= 'f') : got == wanted;
    });
}

bool is_store_file(std::string_view name) {
    return matches(name, "################-################.kv") ||
           matches(name, "################-################-################.snapshot");
}

bool is_unfinished_file(std::string_view name) {
    const size_t dot = name.size() - temporary_suffix_length;
    return name.size() > temporary_suffix_length && name[dot] == '.' && is_store_file(name.substr(0, dot));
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

} // namespace

StoreFolder::StoreFolder(const fs::path & path, int64_t max_bytes)
    : path_(fs::absolute(path.has_filename() ? path : path.parent_path())), max_bytes_(max_bytes) {
    require_private(path_);
    scan();
    evict_down_to(max_bytes_);
}

// Lists the folder's files in LRU order, and removes abandoned writes.
void StoreFolder::scan() {
    std::vector<std::tuple<fs::file_time_type, std::string, int64_t>> found;
    const std::error_code listing_error = for_each_name_in(path_, [&](const std::string & name) {
        const fs::path file = path_ / path_from_utf8(name);
        std::error_code error;
        const fs::file_time_type written = fs::last_write_time(file, error);
        const auto bytes = static_cast<int64_t>(fs::file_size(file, error));
        if (!error && is_store_file(name)) {
            found.emplace_back(written, name, bytes);
        } else if (!error && is_unfinished_file(name)) {
            had_unfinished_write_ |= remove_if_abandoned(file, bytes, written);
        }
    });
    if (listing_error) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "cannot read the prefix store ", path_, ": ", listing_error.message());
    }
    std::sort(found.begin(), found.end());
    for (const auto & [written, name, bytes] : found) {
        files_.add({name, {}, bytes});
    }
}

// The next process reads the LRU order from the files' modification times. They are set explicitly, because the file
// system's own timestamps are too coarse for that.
bool StoreFolder::touch(const std::string & name) {
    if (files_.use(name) == nullptr) {
        return false;
    }
    std::error_code error;
    fs::last_write_time(path_ / name, fs::file_time_type::clock::now(), error);
    return error != std::errc::no_such_file_or_directory;
}

void StoreFolder::write(const std::string & name, const std::string & bytes) {
    const auto size = static_cast<int64_t>(bytes.size());
    if (size > max_bytes_) {
        fail(GGML_PAGED_TOO_LARGE, "the prefix store may hold ", max_bytes_,
             " bytes, which is less than a block or a snapshot");
    }
    evict_down_to(max_bytes_ - size);
    if (const std::error_code error = write_file_atomically(path_ / name, bytes)) {
        fail(GGML_PAGED_INTERNAL, "cannot write to the prefix store ", path_, ": ", error.message());
    }
    files_.add({name, {}, size});
}

// The read asks for one byte more than the recorded size, so that a file that has since grown fails the store's checks.
std::optional<std::string> StoreFolder::read(const std::string & name) {
    const auto * entry = files_.use(name);
    std::optional<std::string> bytes = entry != nullptr ? read_file(path_ / name, entry->bytes + 1) : std::nullopt;
    if (!bytes) { // Another process may have evicted the file.
        files_.remove(name);
    }
    return bytes;
}

void StoreFolder::remove(const std::string & name) {
    std::error_code ignored;
    fs::remove(path_ / name, ignored);
    files_.remove(name);
}

// Evicts the least recently used files until the rest take at most `bytes`.
void StoreFolder::evict_down_to(int64_t bytes) {
    while (files_.bytes() > bytes) {
        remove(std::string(files_.entries().front().key));
    }
}

} // namespace ggml_paged
