// Keeps one model's KV blocks and snapshots in a folder on disk (the prefix store), for this process and later ones.
// docs/prefix-cache.md gives the format.
#pragma once

#include "cpp/cache/prefix/prefix_tree.h"
#include "cpp/cache/swap/store_folder.h"
#include "cpp/cache/swap/warnings.h"

#include <memory>
#include <string_view>
#include <vector>

namespace ggml_paged {

// Returns the text by which a store's files name their model.
inline std::string store_model(const std::string & model_id, int32_t block_size) {
    return model_id + ", blocks of " + std::to_string(block_size);
}

// Holds the tokens of a prefix's first block, and their KV.
struct FirstBlock {
    std::vector<int32_t> tokens;
    std::string content;
};

// Returns the first block of any of this model's stored prefixes for whose scope `accepts` returns true, or nothing.
// Blocks that have inputs other than tokens, such as images, are skipped.
GGML_PAGED_API std::optional<FirstBlock> find_first_block(const std::filesystem::path & folder,
                                                          const std::string & model, size_t block_bytes,
                                                          bool (*accepts)(std::string_view scope));

// Returns a hash as it appears in a file's name.
std::string hexadecimal(uint64_t hash);

// A failed write adds a warning. Reading a file that is damaged or another model's adds a warning and removes the file.
class Store {
public:
    using Node = PrefixTree::Node;

    // The stores of a model and of its draft model may share a folder.
    Store(std::shared_ptr<StoreFolder> folder, std::string model, size_t block_bytes, Warnings & warnings);

    const std::shared_ptr<StoreFolder> & folder() const { return folder_; }

    // True if the folder has files, but none of this model.
    bool is_foreign() const { return folder_->bytes() > 0 && !folder_->has_name_starting_with(model_tag_); }

    bool has_block(uint64_t hash) const { return folder_->has(block_file(hash)); }
    bool touch_block(uint64_t hash) { return folder_->touch(block_file(hash)); }
    int64_t block_file_bytes(const Node & node) const;
    void write_block(const Node & node, const std::string & content);
    std::optional<std::string> read_block(const Node & node);
    void remove_block(uint64_t hash) { folder_->remove(block_file(hash)); }

    // A snapshot's `name` finds its file, and its `key` confirms that the file is the right one.
    bool has_snapshot(const std::string & name) const { return folder_->has(snapshot_file(name)); }
    bool has_snapshot_starting_with(const std::string & start) const;
    bool touch_snapshot(const std::string & name) { return folder_->touch(snapshot_file(name)); }
    void write_snapshot(const std::string & name, const std::string & key, const std::string & content);
    std::optional<std::string> read_snapshot(const std::string & name, const std::string & key);
    void remove_snapshot(const std::string & name) { folder_->remove(snapshot_file(name)); }

    // Returns the name and the key of each snapshot whose name has this start. No checksum is verified.
    std::map<std::string, std::string> snapshot_keys(const std::string & start) const;

private:
    struct File {
        uint32_t version;
        std::string key;
        std::string content;
    };

    std::string block_file(uint64_t hash) const { return model_tag_ + "-" + hexadecimal(hash) + ".kv"; }
    std::string snapshot_file(const std::string & name) const { return model_tag_ + "-" + name + ".snapshot"; }
    void write(const std::string & file_name, const std::string & key, const std::string & content);
    std::optional<File> read(const std::string & file_name);
    void reject(const std::string & file_name, const char * fault);
    std::optional<std::string> content_if(const std::string & file_name, File & file, const std::string & key);

    std::shared_ptr<StoreFolder> folder_;
    std::string model_;
    size_t block_bytes_;
    std::string model_tag_;
    Warnings & warnings_;
};

} // namespace ggml_paged
