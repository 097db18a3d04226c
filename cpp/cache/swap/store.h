// The prefix store: KV blocks in a folder on disk, for this process and later ones. docs/prefix-cache.md gives the
// format.
#pragma once

#include "cpp/cache/lru.h"
#include "ggml_paged/common.h"

#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace ggml_paged {

// Returns the text by which a store's files name their model.
inline std::string store_model(const std::string & model_id, int32_t block_size) {
    return model_id + ", blocks of " + std::to_string(block_size);
}

// True if the folder has any block of this model.
GGML_PAGED_API bool store_holds(const std::filesystem::path & folder, const std::string & model, size_t block_bytes);

// Each block is one file, which names its model and its whole prefix. So any file may go missing, and processes may
// share the folder. A process counts towards `max_bytes` only the files that it found at the start and those that it
// wrote, and evicts them in LRU order.
class Store {
public:
    // Throws if the folder cannot be made, or is not private.
    Store(const std::filesystem::path & folder, int64_t max_bytes, std::string model, size_t block_bytes);

    // Returns the warnings about what the folder held when the store was opened.
    const std::vector<std::string> & warnings() const { return warnings_; }

    int64_t bytes() const { return files_.bytes(); }
    bool has(uint64_t hash) const { return files_.has(name_of(hash)); }

    // Returns the size of the file for a block whose whole prefix has a key of `key_bytes`.
    int64_t file_bytes(size_t key_bytes) const;

    // Marks the block's file as the most recently used, for later processes too. Returns false if there is no such
    // file.
    bool touch(uint64_t hash);

    // Evicts other files if the store is full. Throws, with the cause, if the file cannot be written.
    void write(uint64_t hash, const std::string & key, const std::string & content);

    // Returns the block's KV, or nothing if the store lacks it. If the file cannot be trusted, this removes it and
    // throws.
    std::optional<std::string> read(uint64_t hash, const std::string & key);

private:
    void scan();
    void evict_down_to(int64_t bytes);
    void remove(const std::string & name);
    std::string name_of(uint64_t hash) const;

    std::filesystem::path folder_;
    int64_t max_bytes_;
    std::string model_;
    size_t block_bytes_;
    std::string model_tag_;
    Lru<std::string, std::monostate> files_;
    std::vector<std::string> warnings_;
};

} // namespace ggml_paged
