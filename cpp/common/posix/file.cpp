#include "cpp/common/file.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>

namespace ggml_paged {
namespace {

namespace fs = std::filesystem;

using File = std::unique_ptr<std::FILE, int (*)(std::FILE *)>;

File open_to_read(const fs::path & path) {
    return {std::fopen(path.c_str(), "rbe"), std::fclose};
}

std::error_code error_from_errno() {
    return {errno, std::generic_category()};
}

} // namespace

bool make_private_folder(const fs::path & folder, std::error_code & error) {
    fs::create_directories(folder.parent_path(), error);
    error.clear(); // If a parent is still missing, mkdir reports it.
    struct stat status{};
    if ((mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) || stat(folder.c_str(), &status) != 0) {
        error = error_from_errno();
        return false;
    }
    return S_ISDIR(status.st_mode) && status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

// This avoids std::filesystem::directory_iterator, which in libstdc++ ends the process if it runs out of memory.
std::error_code for_each_name_in(const fs::path & folder, const std::function<void(const std::string &)> & visit) {
    const std::unique_ptr<DIR, int (*)(DIR *)> listing(opendir(folder.c_str()), closedir);
    if (!listing) {
        return error_from_errno();
    }
    while (const dirent * entry = readdir(listing.get())) {
        visit(entry->d_name);
    }
    return {};
}

std::optional<std::string> read_file(const fs::path & path, size_t max_bytes) {
    const File file = open_to_read(path);
    if (!file) {
        return std::nullopt;
    }
    std::string content(max_bytes, '\0');
    content.resize(std::fread(content.data(), 1, content.size(), file.get()));
    return content;
}

std::error_code write_file_atomically(const fs::path & path, const std::string & content) {
    // A write past this limit would end the process with SIGXFSZ.
    if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && content.size() > limit.rlim_cur) {
        return std::make_error_code(std::errc::file_too_large);
    }
    std::string temporary = path.string() + ".XXXXXX";
    const int descriptor = mkostemp(temporary.data(), O_CLOEXEC);
    const File file(descriptor >= 0 ? fdopen(descriptor, "wb") : nullptr, std::fclose);
    if (file && flock(descriptor, LOCK_EX) == 0 &&
        std::fwrite(content.data(), 1, content.size(), file.get()) == content.size() && std::fflush(file.get()) == 0 &&
        std::rename(temporary.c_str(), path.c_str()) == 0) {
        return {};
    }
    const std::error_code error = error_from_errno();
    if (!file && descriptor >= 0) {
        close(descriptor);
    }
    std::remove(temporary.c_str());
    return error;
}

bool remove_if_unlocked(const fs::path & path) {
    const File file = open_to_read(path);
    return file && flock(fileno(file.get()), LOCK_EX | LOCK_NB) == 0 && std::remove(path.c_str()) == 0;
}

} // namespace ggml_paged
