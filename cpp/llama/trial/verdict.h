// The result of the trial of our kernel on a GPU.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

namespace ggml_paged {

enum class BatchKind : uint8_t { decode, prefill, shared_prefix, drafts };

constexpr std::array<const char *, 4> batch_kind_names = {"decode", "prefill", "a shared prefix", "drafts"};

struct Verdict {
    std::array<bool, batch_kind_names.size()> wins{}; // [BatchKind]
    std::string summary;                              // This line says what was found.

    bool wins_at(BatchKind kind) const { return wins[static_cast<size_t>(kind)]; }
    bool wins_any() const { return std::find(wins.begin(), wins.end(), true) != wins.end(); }
    bool wins_all() const { return std::find(wins.begin(), wins.end(), false) == wins.end(); }

    // Returns the verdict for a kernel that has no rival.
    static Verdict unopposed(std::string reason) { return {{true, true, true, true}, std::move(reason)}; }
};

} // namespace ggml_paged
