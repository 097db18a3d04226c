// Serves the page that shows the cache at work. Its files are in this folder, and cmake/hooks.cmake embeds them.
#pragma once

#include "cpp/server/metrics.h"

#include <optional>
#include <string>
#include <string_view>

struct common_params;

namespace ggml_paged {

struct PageFile {
    std::string_view content;
    const char * type;
};

// The page is at /kv-paged, and also at the root unless llama.cpp's chat page or --path has that.
std::optional<PageFile> page_file_at(const std::string & path, const common_params & params, bool has_chat_page);

namespace hooks {

// Answers a request for one of the page's files, and returns false for any other. A browser cannot send an API key as
// it opens a page, so the files are public. They hold no figures.
template <typename Request, typename Response>
bool serves_page(const common_params & params, const Request & request, Response & response, bool has_chat_page) {
    const bool reads = request.method == "GET" || request.method == "HEAD";
    const std::optional<PageFile> file = reads ? page_file_at(request.path, params, has_chat_page) : std::nullopt;
    if (file) {
        response.set_header("Cache-Control", "no-cache");
        response.set_header("Content-Security-Policy",
                            "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
                            "img-src data:; form-action 'none'; frame-ancestors 'none'");
        response.set_content(file->content.data(), file->content.size(), file->type);
    }
    return file.has_value();
}

} // namespace hooks
} // namespace ggml_paged
