#include "cpp/common/event.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace ggml_paged {

Event::Event() {
    std::array<int, 2> ends{};
    if (pipe(ends.data()) != 0) {
        throw std::system_error(errno, std::generic_category(), "cannot make a pipe");
    }
    for (size_t i = 0; i < ends.size(); ++i) {
        fcntl(ends[i], F_SETFD, FD_CLOEXEC);
        handles_[i] = ends[i];
    }
}

void Event::set() const noexcept {
    const int interrupted_error = errno;
    [[maybe_unused]] const auto written = write(static_cast<int>(handles_[1]), "", 1);
    errno = interrupted_error;
}

void Event::wait() const noexcept {
    char byte = 0;
    while (read(static_cast<int>(handles_[0]), &byte, 1) < 0 && errno == EINTR) {
    }
}

} // namespace ggml_paged
