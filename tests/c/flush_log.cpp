// Preloaded by the tests. llama.cpp's programs print from a thread that they do not wait for, so a quick run may exit
// before its results are out.
#include <log.h>

namespace {

__attribute__((destructor)) void flush_log() {
    common_log_pause(common_log_main());
}

} // namespace
