// Looks up a ggml type by its name.
#pragma once

#include "cpp/common/arguments.h"

#include <ggml.h>

#include <cstring>

namespace ggml_paged {

// Throws if there is no such type. `argument` is what the error message calls the name.
inline ggml_type type_named(const char * name, const char * argument) {
    required(name, argument);
    for (int i = 0; i < GGML_TYPE_COUNT; ++i) {
        const auto type = static_cast<ggml_type>(i);
        // Types that ggml has withdrawn keep a place in its table, with no block size.
        if (ggml_blck_size(type) > 0 && std::strcmp(ggml_type_name(type), name) == 0) {
            return type;
        }
    }
    fail(GGML_PAGED_INVALID_ARGUMENT, argument, " is '", name, "', which is no ggml type: try f16, bf16, q8_0 or q4_0");
}

} // namespace ggml_paged
