#include "cpp/server/page/page.h"

#include "cpp/llama/options.h"

#include <common.h>

namespace ggml_paged {
namespace {

constexpr char html[] = {
#include "kv-paged.html.inc"
};
constexpr char script[] = {
#include "kv-paged.js.inc"
};
constexpr char style[] = {
#include "kv-paged.css.inc"
};

} // namespace

std::optional<PageFile> page_file_at(const std::string & path, const common_params & params, bool has_chat_page) {
    if (!default_options().enabled || !params.ui || !string_starts_with(path, params.api_prefix)) {
        return std::nullopt;
    }
    const std::string name = path.substr(params.api_prefix.size());
    if (name == "/kv-paged" || (name == "/" && !has_chat_page && params.public_path.empty())) {
        return PageFile{{html, sizeof(html)}, "text/html; charset=utf-8"};
    }
    if (name == "/kv-paged.js") {
        return PageFile{{script, sizeof(script)}, "text/javascript; charset=utf-8"};
    }
    if (name == "/kv-paged.css") {
        return PageFile{{style, sizeof(style)}, "text/css; charset=utf-8"};
    }
    return std::nullopt;
}

} // namespace ggml_paged
