// An event that a thread waits for, and that a signal handler can safely set.
#pragma once

#include "ggml_paged/common.h"

#include <array>
#include <cstdint>

namespace ggml_paged {

// An event lasts as long as the process, since a signal may come at any time.
class Event {
public:
    // Throws if the system refuses.
    GGML_PAGED_API Event();

    // This takes no lock and allocates nothing.
    GGML_PAGED_API void set() const noexcept;

    // Returns once `set` has been called.
    GGML_PAGED_API void wait() const noexcept;

private:
    std::array<intptr_t, 2> handles_{};
};

} // namespace ggml_paged
