// Under -DGGML_PAGED=OFF no cache is paged, so the index of its cells stays empty.
#pragma once

#include <ggml-paged-hooks.h>

namespace ggml_paged::by_version {

struct CellIndex {
    const CellIndex & of(int) const { return *this; }
    void add(CellTables &, int, int, unsigned) {}
    void remove(CellTables &, int, int, unsigned) {}
    void clear() {}
};

} // namespace ggml_paged::by_version
