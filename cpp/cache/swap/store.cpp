#include "cpp/cache/swap/store.h"

#include "cpp/common/error.h"
#include "cpp/common/hash.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <memory>
#include <vector>

namespace ggml_paged {
namespace {

namespace fs = std::filesystem;

constexpr char magic[] = "GGMLPAGE";
constexpr uint32_t format_version = 1;

// The model's id, the prefix's key and the KV follow, and then a checksum of all before it.
struct Header {
    char magic[8];
    uint32_t version;
    uint32_t model_bytes;
    uint64_t key_bytes;
    uint64_t content_bytes;
};

// MODEL-PREFIX.kv, each part 16 hexadecimal digits. While it is written, a dot and six more characters follow.
constexpr size_t name_length = 16 + 1 + 16 + 3;

using File = std::unique_ptr<std::FILE, int (*)(std::FILE *)>;

std::string hexadecimal(uint64_t value) {
    char digits[17];
    std::snprintf(digits, sizeof(digits), "%016" PRIx64, value);
    return digits;
}

bool is_ours(const std::string & name) {
    const bool whole = name.size() == name_length || (name.size() == name_length + 7 && name[name_length] == '.');
    return whole && name.find_first_not_of("0123456789abcdef") == 16 && name[16] == '-' &&
           name.find_first_not_of("0123456789abcdef", 17) == 33 && name.compare(33, 3, ".kv") == 0;
}

void require_private(const fs::path & folder) {
    std::error_code error;
    fs::create_directories(folder.parent_path(), error);
    struct stat status{};
    if ((mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) || stat(folder.c_str(), &status) != 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "cannot make the prefix store ", folder, ": ", std::strerror(errno));
    }
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the prefix store ", folder,
             " must be a folder of your own that others cannot write to: name a new one");
    }
}

// A writer locks its file from before its first byte until it has its name. An empty one may be about to be locked.
bool remove_if_abandoned(const fs::path & path, int64_t bytes, fs::file_time_type written) {
    if (bytes == 0 && written > fs::file_time_type::clock::now() - std::chrono::minutes(1)) {
        return false;
    }
    const File file(std::fopen(path.c_str(), "rbe"), std::fclose);
    return file && flock(fileno(file.get()), LOCK_EX | LOCK_NB) == 0 && std::remove(path.c_str()) == 0;
}

// Null if the file is sound.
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

Store::Store(const fs::path & folder, int64_t most_bytes, std::string model, size_t block_bytes)
    : folder_(fs::absolute(folder.has_filename() ? folder : folder.parent_path())), most_bytes_(most_bytes),
      model_(std::move(model)), block_bytes_(block_bytes),
      model_tag_(hexadecimal(hash_bytes(block_bytes, model_.data(), model_.size()))) {
    require_private(folder_);
    scan();
    shrink_to(most_bytes_);
}

// Not with directory_iterator, which in libstdc++ ends the process if it runs out of memory.
void Store::scan() {
    const std::unique_ptr<DIR, int (*)(DIR *)> listing(opendir(folder_.c_str()), closedir);
    if (!listing) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "cannot read the prefix store ", folder_, ": ", std::strerror(errno));
    }
    std::vector<std::tuple<fs::file_time_type, std::string, int64_t>> found;
    bool any_for_this_model = false;
    while (const dirent * entry = readdir(listing.get())) {
        const std::string name = entry->d_name;
        const fs::path path = folder_ / name;
        std::error_code error;
        const fs::file_time_type written = fs::last_write_time(path, error);
        const auto bytes = static_cast<int64_t>(fs::file_size(path, error));
        if (error || !is_ours(name)) {
            continue;
        }
        if (name.size() == name_length) {
            found.emplace_back(written, name, bytes);
            any_for_this_model |= name.compare(0, model_tag_.size(), model_tag_) == 0;
        } else if (remove_if_abandoned(path, bytes, written)) {
            remarks_.push_back("the prefix store " + folder_.string() + " held a write that was never finished");
        }
    }
    std::sort(found.begin(), found.end());
    for (const auto & [written, name, bytes] : found) {
        files_.add({name, {}, bytes});
    }
    if (!found.empty() && !any_for_this_model) {
        remarks_.push_back("the prefix store " + folder_.string() +
                           " is from another model, KV type, block size or mode");
    }
}

int64_t Store::file_bytes(size_t key_bytes) const {
    return static_cast<int64_t>(sizeof(Header) + model_.size() + key_bytes + block_bytes_ + sizeof(uint64_t));
}

// The next process reads the order of use from the files' times. The system's own stamps are too coarse for that.
bool Store::touch(uint64_t hash) {
    const std::string name = name_of(hash);
    if (files_.use(name) == nullptr) {
        return false;
    }
    std::error_code error;
    fs::last_write_time(folder_ / name, fs::file_time_type::clock::now(), error);
    return error != std::errc::no_such_file_or_directory;
}

// Under its name only once it is whole. It is not synced: after a power cut, the checksum tells.
void Store::write(uint64_t hash, const std::string & key, const std::string & content) {
    Header header = {{}, format_version, static_cast<uint32_t>(model_.size()), key.size(), content.size()};
    std::memcpy(header.magic, magic, sizeof(header.magic));
    std::string file(reinterpret_cast<const char *>(&header), sizeof(header));
    file.append(model_).append(key).append(content);
    const uint64_t checksum = hash_bytes(0, file.data(), file.size());
    file.append(reinterpret_cast<const char *>(&checksum), sizeof(checksum));
    const auto bytes = static_cast<int64_t>(file.size());
    if (bytes > most_bytes_) {
        fail(GGML_PAGED_TOO_LARGE, "the prefix store may hold ", most_bytes_, " bytes, which is less than a block");
    }
    shrink_to(most_bytes_ - bytes);

    const fs::path path = folder_ / name_of(hash);
    std::string unfinished = path.string() + ".XXXXXX";
    const int descriptor = mkostemp(unfinished.data(), O_CLOEXEC); // for its owner alone
    const File out(descriptor >= 0 ? fdopen(descriptor, "wb") : nullptr, std::fclose);
    if (!out || flock(descriptor, LOCK_EX) != 0 || std::fwrite(file.data(), file.size(), 1, out.get()) != 1 ||
        std::fflush(out.get()) != 0 || std::rename(unfinished.c_str(), path.c_str()) != 0) {
        const int cause = errno;
        if (!out && descriptor >= 0) {
            close(descriptor);
        }
        std::remove(unfinished.c_str());
        fail(GGML_PAGED_INTERNAL, "cannot write to the prefix store ", folder_, ": ", std::strerror(cause));
    }
    files_.add({name_of(hash), {}, bytes});
}

std::optional<std::string> Store::read(uint64_t hash, const std::string & key) {
    const std::string name = name_of(hash);
    const fs::path path = folder_ / name;
    const File in(files_.use(name) != nullptr ? std::fopen(path.c_str(), "rbe") : nullptr, std::fclose);
    if (!in) { // another process has evicted it
        files_.remove(name);
        return std::nullopt;
    }
    // A byte more than the right file has, so that a longer one shows.
    std::string file(file_bytes(key.size()) + 1, '\0');
    file.resize(std::fread(file.data(), 1, file.size(), in.get()));
    if (const char * fault = fault_in(file, model_, block_bytes_)) {
        remove(name);
        fail(GGML_PAGED_INTERNAL, "cannot use ", path, ": ", fault);
    }
    const size_t key_at = sizeof(Header) + model_.size();
    const size_t content_at = file.size() - sizeof(uint64_t) - block_bytes_;
    if (file.compare(key_at, content_at - key_at, key) != 0) { // another prefix with the same hash
        remove(name);
        return std::nullopt;
    }
    touch(hash);
    return file.substr(content_at, block_bytes_);
}

void Store::shrink_to(int64_t bytes) {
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
