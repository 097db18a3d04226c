// The memory behind a pool's cells, where that is committed on demand and may run out.
#pragma once

#include <cstdint>

namespace ggml_paged {

// The cells that have memory are always the pool's first ones.
class Backing {
public:
    Backing() = default;
    Backing(const Backing &) = delete;
    Backing & operator=(const Backing &) = delete;
    virtual ~Backing() = default;

    // Gives memory to the first `cells`. Returns false if there is too little.
    virtual bool try_commit(int32_t cells) noexcept = 0;
    virtual int32_t committed_cells() const noexcept = 0;

    // True from a failed try_commit until those cells have memory after all.
    virtual bool is_short() const noexcept = 0;
};

} // namespace ggml_paged
