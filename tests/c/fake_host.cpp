// When preloaded, this library makes a program read a file of /proc or /sys from under the folder that TEST_HOST names,
// if the folder has that file.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
extern "C" __attribute__((visibility("default"))) FILE * fopen64(const char * path, const char * mode) {
    static const auto next = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
    const char * root = std::getenv("TEST_HOST");
    FILE * fake = root != nullptr && mode[0] == 'r' ? next((std::string(root) + path).c_str(), mode) : nullptr;
    return fake != nullptr ? fake : next(path, mode);
}
