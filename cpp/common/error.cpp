#include "cpp/common/error.h"

#include <cstdio>
#include <new>

namespace {

// The buffer has a fixed size, because one of the failures to report is a lack of memory.
thread_local char last_error[2048];

ggml_paged_status record(ggml_paged_status status, const char * message) {
    std::snprintf(last_error, sizeof(last_error), "%s", message);
    return status;
}

} // namespace

ggml_paged_status ggml_paged::record_current_exception() noexcept {
    try {
        throw;
    } catch (const Error & error) {
        return record(error.status(), error.what());
    } catch (const std::bad_alloc &) {
        return record(GGML_PAGED_OUT_OF_MEMORY, "out of memory");
    } catch (const std::exception & error) {
        return record(GGML_PAGED_INTERNAL, error.what());
    } catch (...) {
        return record(GGML_PAGED_INTERNAL, "an exception of unknown type");
    }
}

const char * ggml_paged_last_error(void) {
    return last_error;
}

const char * ggml_paged_status_name(ggml_paged_status status) {
    switch (status) {
        case GGML_PAGED_OK: return "ok";
        case GGML_PAGED_INVALID_ARGUMENT: return "invalid_argument";
        case GGML_PAGED_NOT_FOUND: return "not_found";
        case GGML_PAGED_EXISTS: return "exists";
        case GGML_PAGED_POOL_FULL: return "pool_full";
        case GGML_PAGED_TOO_LARGE: return "too_large";
        case GGML_PAGED_OUT_OF_ORDER: return "out_of_order";
        case GGML_PAGED_UNSUPPORTED: return "unsupported";
        case GGML_PAGED_BAD_MODEL: return "bad_model";
        case GGML_PAGED_OUT_OF_MEMORY: return "out_of_memory";
        case GGML_PAGED_INTERNAL: return "internal";
    }
    return "unknown";
}
