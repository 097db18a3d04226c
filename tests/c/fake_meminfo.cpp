// When preloaded, this library makes a program read the file that TEST_MEMINFO names in place of /proc/meminfo.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
extern "C" __attribute__((visibility("default"))) FILE * fopen64(const char * path, const char * mode) {
    static const auto next = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
    return next(std::string_view(path) == "/proc/meminfo" ? std::getenv("TEST_MEMINFO") : path, mode);
}
