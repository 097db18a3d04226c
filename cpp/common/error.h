// Failures are exceptions inside the library, and become a status and a message at the C boundary.
#pragma once

#include "cpp/common/export.h"
#include "ggml_paged/common.h"

#include <sstream>
#include <stdexcept>
#include <string>

namespace ggml_paged {

class GGML_PAGED_CLASS_API Error : public std::runtime_error {
public:
    Error(ggml_paged_status status, const std::string & message) : std::runtime_error(message), status_(status) {}

    ggml_paged_status status() const { return status_; }

private:
    ggml_paged_status status_;
};

template <typename... Parts>
[[noreturn]] void fail(ggml_paged_status status, const Parts &... parts) {
    std::ostringstream message;
    (message << ... << parts);
    throw Error(status, message.str());
}

// Turns a failed status back into an exception, where the library calls its own C API.
inline void require_ok(ggml_paged_status status) {
    if (status != GGML_PAGED_OK) {
        fail(status, ggml_paged_last_error());
    }
}

// Returns the status for the exception being handled, and leaves its message for ggml_paged_last_error(). Call it from
// a catch block.
GGML_PAGED_API ggml_paged_status record_current_exception() noexcept;

// The body of every C function runs inside this.
template <typename Body>
ggml_paged_status guard(const Body & body) noexcept {
    try {
        body();
        return GGML_PAGED_OK;
    } catch (...) {
        return record_current_exception();
    }
}

// Runs optional work, and returns false if the work threw. The last error is left as it is.
template <typename Body>
bool try_or_skip(const Body & body) noexcept {
    try {
        body();
        return true;
    } catch (...) {
        return false;
    }
}

} // namespace ggml_paged
