#include "cpp/common/event.h"

#include "cpp/common/windows/api.h"

#include <system_error>

namespace ggml_paged {

Event::Event() : handles_{reinterpret_cast<intptr_t>(CreateEventW(nullptr, TRUE, FALSE, nullptr))} {
    if (handles_[0] == 0) {
        throw std::system_error(static_cast<int>(GetLastError()), std::system_category(), "cannot make an event");
    }
}

void Event::set() const noexcept {
    SetEvent(reinterpret_cast<HANDLE>(handles_[0]));
}

void Event::wait() const noexcept {
    WaitForSingleObject(reinterpret_cast<HANDLE>(handles_[0]), INFINITE);
}

} // namespace ggml_paged
