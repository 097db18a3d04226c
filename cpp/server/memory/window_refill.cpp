#include "cpp/server/memory/window_refill.h"

#include "cpp/llama/memory/saved_cells.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {

void WindowRefill::Range::save_if_whole(const CellTables & window, int32_t slot) {
    const hooks::Cells cells = is_missing() ? window.cells_between(slot, begin, end) : hooks::Cells();
    if (!cells.empty() && static_cast<int32_t>(cells.size()) == end - begin) {
        saved = written_by([&](SnapshotWriter & out) { save_cells(window, cells, out); });
    }
}

void WindowRefill::plan(const CellTables & window, int32_t slot, int32_t length, ContextShift shift, bool was_shifted) {
    length_after_ = length - shift.dropped;
    const int32_t first_held = window.attention_window().first_needed(length);
    const int32_t first_needed = window.attention_window().first_needed(length_after_);
    if (const Range kept{first_needed, std::min(shift.kept, first_held)};
        kept.begin != kept_.begin || kept.end != kept_.end) {
        kept_ = kept;
    }
    moved_ = {std::max(first_needed, shift.kept) + shift.dropped, first_held, -shift.dropped};
    kept_.save_if_whole(window, slot);
    if (!was_shifted) {
        moved_.save_if_whole(window, slot);
    }
}

std::vector<int32_t> WindowRefill::points_to_save() const {
    std::vector<int32_t> points;
    for (const Range * range : {&kept_, &moved_}) {
        if (range->is_missing()) {
            points.push_back(range->end);
        }
    }
    return points;
}

void WindowRefill::save(const CellTables & window, int32_t slot, int32_t length) {
    for (Range * range : {&kept_, &moved_}) {
        if (range->end == length) {
            range->save_if_whole(window, slot);
        }
    }
}

void WindowRefill::restore(CellTables & window, int32_t slot, int32_t length) {
    if (std::exchange(length_after_, -1) != length && kept_.saved.size() + moved_.saved.size() > 0) {
        fail(GGML_PAGED_INTERNAL, "the server has shifted the context in a way that we do not know");
    }
    for (const Range * range : {&kept_, &moved_}) {
        if (range->saved.empty()) {
            continue;
        }
        window.remove_cells(slot, window.cells_between(slot, range->begin + range->delta, range->end + range->delta));
        SnapshotReader in(range->saved);
        for (const uint32_t cell : restore_cells(window, slot, in)) {
            if (range->delta != 0) {
                window.shift_cell(cell, range->delta);
            }
        }
    }
    moved_ = {};
}

} // namespace ggml_paged
