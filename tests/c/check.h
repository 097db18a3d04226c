// A check that fails prints its place and the library's last error, and aborts the program.
#pragma once

#include "ggml_paged/common.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check_that(condition, #condition, __FILE__, __LINE__)
#define CHECK_OK(call) CHECK((call) == GGML_PAGED_OK)
#define CHECK_ERROR(text) CHECK(strstr(ggml_paged_last_error(), text) != NULL)

static inline void check_that(bool holds, const char * condition, const char * file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, condition, ggml_paged_last_error());
        abort();
    }
}
