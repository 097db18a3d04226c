// A context shift moves a slot's last tokens up to its first ones, which can bring tokens back into a sliding window
// after they have left it. Their cells may have gone to other sequences by then, or never been restored from a
// snapshot. So their KV is kept in host memory, recomputed first if need be, and put back after the shift.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ggml_paged {

class CellTables;

// A context shift keeps a slot's first tokens, drops the next ones, and moves the rest up.
struct ContextShift {
    int32_t kept;
    int32_t dropped;
};

// Serves one request.
class WindowRefill {
public:
    bool is_planned() const { return length_after_ >= 0; }

    // Finds the tokens that the slot's next shift brings back, and saves those that `window` still has. `length` is the
    // slot's. If the slot `was_shifted` before, only its kept tokens still have the KV that recomputing gives, so any
    // others are recomputed even if they are there: the answer must not depend on whether they were.
    void plan(const CellTables & window, int32_t slot, int32_t length, ContextShift shift, bool was_shifted);

    // Returns the lengths at which a recompute of the slot's tokens must call `save`. The list is empty if none is due.
    std::vector<int32_t> points_to_save() const;
    void save(const CellTables & window, int32_t slot, int32_t length);

    // Gives the saved tokens back to the slot, which the server has just shifted to `length`. Throws on failure.
    void restore(CellTables & window, int32_t slot, int32_t length);

private:
    // These positions are those before the shift, which adds `delta` to them.
    struct Range {
        int32_t begin = 0;
        int32_t end = 0;
        int32_t delta = 0;
        std::string saved = {};

        bool is_missing() const { return begin < end && saved.empty(); }
        void save_if_whole(const CellTables & window, int32_t slot);
    };

    Range kept_;  // These tokens come back at each shift, and stay saved.
    Range moved_; // Only chunked attention has these: the shift moves them into the chunk of the next token.
    int32_t length_after_ = -1;
};

} // namespace ggml_paged
