#pragma once

#include "cpp/cache/lru.h"

#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace ggml_paged {

// Blocks of KV in a folder, a file each, for this process and later ones. docs/prefix-cache.md has the format.
//
// A file stands alone: it names its model and its whole prefix. So any of them may go missing, and processes may share
// the folder. Each counts towards the cap the files that it found at the start, and those that it wrote.
class Store {
public:
    // Throws if the folder cannot be made, or is not private.
    Store(const std::filesystem::path & folder, int64_t most_bytes, std::string model, size_t block_bytes);

    // On what it found at the start.
    const std::vector<std::string> & remarks() const { return remarks_; }

    int64_t bytes() const { return files_.bytes(); }
    bool has(uint64_t hash) const { return files_.has(name_of(hash)); }

    int64_t file_bytes(size_t key_bytes) const;

    // Makes the block's file the last used, for later processes too. False if there is none.
    bool touch(uint64_t hash);

    // Both throw, with the file and the cause. A file that cannot be trusted is removed.
    void write(uint64_t hash, const std::string & key, const std::string & content);
    std::optional<std::string> read(uint64_t hash, const std::string & key);

private:
    void scan();
    void shrink_to(int64_t bytes);
    void remove(const std::string & name);
    std::string name_of(uint64_t hash) const;

    std::filesystem::path folder_;
    int64_t most_bytes_;
    std::string model_;
    size_t block_bytes_;
    std::string model_tag_;
    Lru<std::string, std::monostate> files_;
    std::vector<std::string> remarks_;
};

} // namespace ggml_paged
