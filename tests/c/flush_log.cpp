// The tests preload this library to flush llama.cpp's log at exit. llama.cpp's programs print from a thread that they
// do not wait for, so a quick run could otherwise exit before its results are printed.
#include <log.h>

namespace {

__attribute__((destructor)) void flush_log() {
    common_log_pause(common_log_main());
}

} // namespace
