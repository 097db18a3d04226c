// A C test program prints its tests' names when run with no arguments, and runs one test when given its name.
// tests/c/test_c.py turns each name into a pytest test.
#pragma once

#include "check.h"

// Starts the definition of a test, and adds the test to the program's list before `main` runs.
#define TEST(name)                                                                                                     \
    static void name(void);                                                                                            \
    __attribute__((constructor)) static void add_##name(void) {                                                        \
        add_test(#name, name);                                                                                         \
    }                                                                                                                  \
    static void name(void)

static struct {
    const char * name;
    void (*run)(void);
} tests[64];
static size_t test_count;

static inline void add_test(const char * name, void (*run)(void)) {
    CHECK(test_count < sizeof(tests) / sizeof(tests[0]));
    tests[test_count].name = name;
    tests[test_count++].run = run;
}

int main(int argc, char ** argv) {
    for (size_t i = 0; i < test_count; ++i) {
        if (argc < 2) {
            puts(tests[i].name);
        } else if (strcmp(argv[1], tests[i].name) == 0) {
            tests[i].run();
            return 0;
        }
    }
    return argc < 2 ? 0 : 2;
}
