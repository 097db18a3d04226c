// The hooks of llama.cpp's common/arg.cpp. cpp/server/flags.cpp defines them.
#pragma once

#include "arg.h"

namespace ggml_paged::hooks {

// Returns --kv-paged and the other --kv-* flags.
std::vector<common_arg> options();

// Applies what --kv-paged implies for other parameters. Throws std::invalid_argument if flags conflict.
void after_parsing(common_params & params, llama_example program, int argc, char ** argv);

} // namespace ggml_paged::hooks
