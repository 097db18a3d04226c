#include "cpp/cache/swap/store.h"

#include "cpp/cache/prefix/prefix.h"
#include "cpp/common/error.h"
#include "cpp/common/file.h"
#include "cpp/common/hash.h"

#include <cinttypes>
#include <cstdio>
#include <cstring>

namespace ggml_paged {
namespace {

constexpr char magic[] = "GGMLPAGE";

// Formats 1 and 2 differ only in a block's key. In format 1, which is still read, it includes all earlier blocks' keys.
constexpr uint32_t format_version = 2;

// In a file, the header is followed by the model's id, the key, the content, and a checksum of all of those.
struct Header {
    char magic[8];
    uint32_t version;
    uint32_t model_bytes;
    uint64_t key_bytes;
    uint64_t content_bytes;
};

std::string tag_of(const std::string & model, size_t block_bytes) {
    return hexadecimal(hash_bytes(block_bytes, model.data(), model.size()));
}

// Reads the header. Returns why the file's bytes cannot be trusted, or null if they can.
const char * fault_in(const std::string & file, const std::string & model, Header & header) {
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
    if (header.version < 1 || header.version > format_version) {
        return "it is of another version";
    }
    if (header.key_bytes > body || header.content_bytes > body ||
        sizeof(header) + header.model_bytes + header.key_bytes + header.content_bytes != body) {
        return "it is cut short";
    }
    if (checksum != hash_bytes(0, file.data(), body)) {
        return "it is damaged";
    }
    return file.compare(sizeof(header), header.model_bytes, model) == 0 ? nullptr : "it is from another model";
}

// Returns the scope and the tokens in a file's key, if the key is that of a prefix's first block.
std::optional<Prefix> first_block_in(std::string_view key, const Header & header) {
    const std::string start = header.version == 1 ? "" : PrefixTree::chained_key(nullptr, "");
    return key.substr(0, start.size()) == start ? Prefix::of_first_key(key.substr(start.size())) : std::nullopt;
}

} // namespace

std::string hexadecimal(uint64_t hash) {
    char digits[17];
    std::snprintf(digits, sizeof(digits), "%016" PRIx64, hash);
    return digits;
}

// An unreadable folder counts as empty here, because opening the store reports that error. To save reading, only the
// start of each file is read at first, so a block whose key exceeds max_key_bytes is not found.
std::optional<FirstBlock> find_first_block(const std::filesystem::path & folder, const std::string & model,
                                           size_t block_bytes, bool (*accepts)(std::string_view scope)) {
    constexpr size_t max_key_bytes = 4096;
    const size_t key_at = sizeof(Header) + model.size();
    const std::string tag = tag_of(model, block_bytes);
    std::optional<FirstBlock> found;
    const std::error_code error = for_each_name_in(folder, [&](const std::string & name) {
        if (found || name.compare(0, tag.size(), tag) != 0 || std::filesystem::path(name).extension() != ".kv") {
            return;
        }
        const std::string start = read_file(folder / name, key_at + max_key_bytes).value_or("");
        Header header{};
        if (start.size() < key_at) {
            return;
        }
        std::memcpy(&header, start.data(), sizeof(header));
        const std::string_view key = std::string_view(start).substr(key_at, header.key_bytes);
        const std::optional<Prefix> prefix =
            key.size() == header.key_bytes ? first_block_in(key, header) : std::nullopt;
        if (!prefix || !prefix->inputs.empty() || !accepts(prefix->scope)) {
            return;
        }
        const size_t content_at = key_at + key.size();
        const std::string file = read_file(folder / name, content_at + block_bytes + sizeof(uint64_t)).value_or("");
        if (fault_in(file, model, header) == nullptr) {
            found = {prefix->tokens, file.substr(content_at, block_bytes)};
        }
    });
    return error ? std::nullopt : found;
}

Store::Store(std::shared_ptr<StoreFolder> folder, std::string model, size_t block_bytes, Warnings & warnings)
    : folder_(std::move(folder)), model_(std::move(model)), block_bytes_(block_bytes),
      model_tag_(tag_of(model_, block_bytes)), warnings_(warnings) {}

int64_t Store::block_file_bytes(const Node & node) const {
    const size_t key_bytes = sizeof(Digest) + node.key.size();
    return static_cast<int64_t>(sizeof(Header) + model_.size() + key_bytes + block_bytes_ + sizeof(uint64_t));
}

void Store::write_block(const Node & node, const std::string & content) {
    write(block_file(node.hash), PrefixTree::chained_key(node.parent, node.key), content);
}

std::optional<std::string> Store::read_block(const Node & node) {
    const std::string file_name = block_file(node.hash);
    std::optional<File> file = read(file_name);
    if (!file) {
        return std::nullopt;
    }
    if (file->content.size() != block_bytes_) {
        reject(file_name, "it is from another model");
        return std::nullopt;
    }
    return content_if(file_name, *file,
                      file->version == 1 ? PrefixTree::whole_key(node)
                                         : PrefixTree::chained_key(node.parent, node.key));
}

bool Store::has_snapshot_starting_with(const std::string & start) const {
    return folder_->has_name_starting_with(model_tag_ + "-" + start);
}

std::map<std::string, std::string> Store::snapshot_keys(const std::string & start) const {
    const std::string tag = model_tag_ + "-";
    const size_t key_at = sizeof(Header) + model_.size();
    std::map<std::string, std::string> keys;
    for (const auto & file : folder_->files()) {
        if (file.key.rfind(tag + start, 0) != 0) {
            continue;
        }
        const std::filesystem::path path = folder_->path() / file.key;
        Header header{};
        read_file(path, sizeof(header)).value_or("").copy(reinterpret_cast<char *>(&header), sizeof(header));
        const size_t key_bytes = std::min<uint64_t>(header.key_bytes, file.bytes);
        if (const std::string bytes = read_file(path, key_at + key_bytes).value_or(""); bytes.size() > key_at) {
            keys[path.stem().string().substr(tag.size())] = bytes.substr(key_at);
        }
    }
    return keys;
}

void Store::write_snapshot(const std::string & name, const std::string & key, const std::string & content) {
    write(snapshot_file(name), key, content);
}

std::optional<std::string> Store::read_snapshot(const std::string & name, const std::string & key) {
    std::optional<File> file = read(snapshot_file(name));
    return file ? content_if(snapshot_file(name), *file, key) : std::nullopt;
}

// The file is not synced to disk: if a power cut damages it, its checksum shows that.
void Store::write(const std::string & file_name, const std::string & key, const std::string & content) {
    Header header = {{}, format_version, static_cast<uint32_t>(model_.size()), key.size(), content.size()};
    std::memcpy(header.magic, magic, sizeof(header.magic));
    std::string file(reinterpret_cast<const char *>(&header), sizeof(header));
    file.reserve(sizeof(header) + model_.size() + key.size() + content.size() + sizeof(uint64_t));
    file.append(model_).append(key).append(content);
    const uint64_t checksum = hash_bytes(0, file.data(), file.size());
    file.append(reinterpret_cast<const char *>(&checksum), sizeof(checksum));
    try {
        folder_->write(file_name, file);
    } catch (const Error & error) {
        warnings_.add(error.what());
    }
}

std::optional<Store::File> Store::read(const std::string & file_name) {
    std::optional<std::string> bytes = folder_->read(file_name);
    if (!bytes) {
        return std::nullopt;
    }
    Header header{};
    if (const char * fault = fault_in(*bytes, model_, header)) {
        reject(file_name, fault);
        return std::nullopt;
    }
    const size_t key_at = sizeof(header) + header.model_bytes;
    std::string key = bytes->substr(key_at, header.key_bytes);
    bytes->erase(0, key_at + header.key_bytes).resize(header.content_bytes);
    return File{header.version, std::move(key), std::move(*bytes)};
}

void Store::reject(const std::string & file_name, const char * fault) {
    folder_->remove(file_name);
    warnings_.add("cannot use " + (folder_->path() / file_name).string() + ": " + fault);
}

// Returns the file's content if it has this key. Otherwise two prefixes have the same hash, and the file is removed.
std::optional<std::string> Store::content_if(const std::string & file_name, File & file, const std::string & key) {
    if (file.key != key) {
        folder_->remove(file_name);
        return std::nullopt;
    }
    folder_->touch(file_name);
    return std::move(file.content);
}

} // namespace ggml_paged
