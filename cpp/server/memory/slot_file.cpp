#include "cpp/server/memory/slot_file.h"

#include "cpp/common/error.h"
#include "cpp/common/file.h"

#include <llama.h>

#include <algorithm>
#include <array>
#include <fstream>

namespace ggml_paged {
namespace {

namespace fs = std::filesystem;

constexpr std::array<char, 8> scope_magic = {'G', 'G', 'M', 'L', 'S', 'L', 'T', '1'};
constexpr uint32_t max_field_bytes = 1 << 16;

// The file ends with the magic, the adapters, the salt and this. The first magic keeps stock from taking a salt for one
// of its own appendices.
struct Footer {
    uint32_t adapters_bytes;
    uint32_t salt_bytes;
    uint32_t is_private;
    std::array<char, 8> magic;
};

} // namespace

// A slot's file starts with a magic number, a version and the number of its tokens.
int32_t tokens_in_slot_file(const std::string & path, int64_t limit) {
    std::array<uint32_t, 3> header{};
    std::ifstream(path_from_utf8(path), std::ios::binary).read(reinterpret_cast<char *>(header.data()), sizeof(header));
    return header[0] == LLAMA_STATE_SEQ_MAGIC ? static_cast<int32_t>(std::min<int64_t>(header[2], limit)) : 0;
}

void add_scope_to_slot_file(const std::string & path, const Scope & scope) {
    const Footer footer = {static_cast<uint32_t>(scope.adapters.size()), static_cast<uint32_t>(scope.salt.size()),
                           scope.shares ? 0U : 1U, scope_magic};
    std::error_code error; // A file system without permissions is no reason to refuse the save.
    fs::permissions(path_from_utf8(path), fs::perms::owner_read | fs::perms::owner_write, error);
    std::ofstream file(path_from_utf8(path), std::ios::binary | std::ios::app);
    file.write(scope_magic.data(), scope_magic.size()) << scope.adapters << scope.salt;
    file.write(reinterpret_cast<const char *>(&footer), sizeof(footer));
    file.close();
    if (!file) {
        fs::remove(path_from_utf8(path), error);
        fail(GGML_PAGED_INTERNAL, "cannot write to the slot's file whose KV it holds");
    }
}

std::optional<Scope> scope_in_slot_file(const std::string & path) {
    std::ifstream file(path_from_utf8(path), std::ios::binary);
    Footer footer{};
    constexpr auto footer_bytes = static_cast<std::streamoff>(sizeof(footer));
    file.seekg(-footer_bytes, std::ios::end).read(reinterpret_cast<char *>(&footer), footer_bytes);
    if (!file || footer.magic != scope_magic) {
        return std::nullopt;
    }
    Scope nobody{"", "", false};
    if (std::max(footer.adapters_bytes, footer.salt_bytes) > max_field_bytes) {
        return nobody;
    }
    std::string fields(footer.adapters_bytes + footer.salt_bytes, '\0');
    const auto field_bytes = static_cast<std::streamoff>(fields.size());
    file.seekg(-footer_bytes - field_bytes, std::ios::end).read(fields.data(), field_bytes);
    return file ? Scope{fields.substr(0, footer.adapters_bytes), fields.substr(footer.adapters_bytes),
                        footer.is_private == 0}
                : nobody;
}

} // namespace ggml_paged
