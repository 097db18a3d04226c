#include "cpp/common/version.h"

const char * ggml_paged::version() {
    return GGML_PAGED_VERSION;
}
