// A C test program prints its tests' names when run with no arguments, and runs one test when given its name.
// tests/c/test_c.py turns each name into a pytest test.
#pragma once

#include "ggml_paged/common.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check_that(condition, #condition, __FILE__, __LINE__)
#define CHECK_OK(call) CHECK((call) == GGML_PAGED_OK)
#define CHECK_ERROR(text) CHECK(strstr(ggml_paged_last_error(), text) != NULL)
#define TEST(function) {#function, function}
#define RUN_TESTS(tests, argc, argv) run_tests(tests, sizeof(tests) / sizeof((tests)[0]), argc, argv)

struct test {
    const char * name;
    void (*run)(void);
};

static inline void check_that(bool holds, const char * condition, const char * file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, condition, ggml_paged_last_error());
        abort();
    }
}

static inline int run_tests(const struct test * tests, size_t count, int argc, char ** argv) {
    for (size_t i = 0; i < count; ++i) {
        if (argc < 2) {
            puts(tests[i].name);
        } else if (strcmp(argv[1], tests[i].name) == 0) {
            tests[i].run();
            return 0;
        }
    }
    return argc < 2 ? 0 : 2;
}
