// What we read from, and add to, the file in which llama-server saves a slot. docs/serving.md gives the format.
#pragma once

#include "cpp/server/tasks.h"

namespace ggml_paged {

// Returns 0 if the file cannot be read, or is no slot's.
int32_t tokens_in_slot_file(const std::string & path, int64_t limit);

// Appends the scope of the file's KV, which stock ignores. Only its owner can then read the file, as it holds the salt.
// Throws on failure, and then removes the file.
void add_scope_to_slot_file(const std::string & path, const Scope & scope);

// Returns nothing if the file does not say whose KV it holds.
std::optional<Scope> scope_in_slot_file(const std::string & path);

} // namespace ggml_paged
