// Manages the folder of a prefix store, and keeps its files within a size by evicting them in LRU order.
#pragma once

#include "cpp/cache/lru.h"

#include <filesystem>
#include <optional>
#include <string>
#include <variant>

namespace ggml_paged {

// Processes may share the folder, because every method tolerates a missing file. A process counts towards `max_bytes`
// only the files that it found at the start and those that it wrote.
class StoreFolder {
public:
    // Throws if the folder cannot be made, belongs to another user, or can be written to by others.
    StoreFolder(const std::filesystem::path & path, int64_t max_bytes);

    const std::filesystem::path & path() const { return path_; }
    int64_t bytes() const { return files_.bytes(); }
    int64_t max_bytes() const { return max_bytes_; }

    // True if opening the folder removed a file that a killed process had begun to write.
    bool had_unfinished_write() const { return had_unfinished_write_; }

    const auto & files() const { return files_.entries(); }
    bool has(const std::string & name) const { return files_.has(name); }
    bool has_name_starting_with(const std::string & start) const { return files_.has_key_starting_with(start); }

    // Marks the file as the most recently used, for later processes too. Returns false if there is no such file.
    bool touch(const std::string & name);

    // Evicts other files if the folder is full. Throws, with the cause, if the file cannot be written.
    void write(const std::string & name, const std::string & bytes);

    std::optional<std::string> read(const std::string & name);
    void remove(const std::string & name);

private:
    void scan();
    void evict_down_to(int64_t bytes);

    std::filesystem::path path_;
    int64_t max_bytes_;
    Lru<std::string, std::monostate> files_;
    bool had_unfinished_write_ = false;
};

} // namespace ggml_paged
