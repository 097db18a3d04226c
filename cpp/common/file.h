// The file operations that the standard library lacks: private folders, file locks and atomic writes.
#pragma once

#include "ggml_paged/common.h"

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <system_error>

namespace ggml_paged {

// Paths reach us in UTF-8, which is not what std::filesystem::path assumes of a std::string on Windows.
inline std::filesystem::path path_from_utf8(const std::string & text) {
    return std::filesystem::u8path(text);
}

// Makes the folder, for its owner alone, unless it exists. Returns true if the path is then a folder of this user's
// that no other user can write to. Sets `error` if the path can neither be made nor examined.
bool make_private_folder(const std::filesystem::path & folder, std::error_code & error);

// Calls `visit` with each name in the folder, perhaps "." and ".." too. Returns an error if the folder cannot be
// opened.
std::error_code for_each_name_in(const std::filesystem::path & folder,
                                 const std::function<void(const std::string &)> & visit);

// Returns up to `max_bytes` from the start of the file, or nothing if the file cannot be opened.
GGML_PAGED_API std::optional<std::string> read_file(const std::filesystem::path & path, size_t max_bytes);

// While write_file_atomically writes a file, the file's name ends in a dot and six more characters.
constexpr size_t temporary_suffix_length = 7;

// Writes a temporary file that only its owner can read, and renames it to `path` once it is whole. The temporary file
// is locked from before its first byte until after the rename, and is removed on failure. Nothing is synced to disk.
GGML_PAGED_API std::error_code write_file_atomically(const std::filesystem::path & path, const std::string & content);

// Removes the file unless a writer holds its lock. Returns true if the file was removed.
bool remove_if_unlocked(const std::filesystem::path & path);

} // namespace ggml_paged
