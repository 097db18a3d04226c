// Names the type of JSON values in llama.cpp's programs. Newer trees wrap nlohmann's type in a class of their own.
#pragma once

#if __has_include(<json.h>)
#include <json.h>
#else
#include <nlohmann/json.hpp>
#endif

namespace ggml_paged::by_version {

#if __has_include(<json.h>)
using Json = common_json;
#else
using Json = nlohmann::ordered_json;
#endif

} // namespace ggml_paged::by_version
