// Lets a pool ask for the memory behind its cells, where that memory is committed on demand and may run out.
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

    // Commits memory for the pool's first `cells` cells. Returns false if too little memory is free.
    virtual bool try_commit(int32_t cells) noexcept = 0;
    virtual int32_t committed_cells() const noexcept = 0;

    // Returns true while fewer cells have memory than the latest failed try_commit asked for.
    virtual bool is_short() const noexcept = 0;
};

} // namespace ggml_paged
