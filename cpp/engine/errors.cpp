#include "cpp/engine/errors.h"

#include <llama.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <stdexcept>
#include <string_view>

namespace ggml_paged {
namespace {

std::atomic<bool> is_quiet{false};
thread_local LlamaErrors * listener = nullptr;

ggml_log_callback next_logger = nullptr;
void * next_logger_data = nullptr;
ggml_abort_callback_t next_abort_handler = nullptr;

// Strips the "function_name: " that starts a log line, and the newline that ends it.
std::string_view message_of(std::string_view line) {
    const size_t name_end = line.find(": ");
    if (name_end != std::string_view::npos && line.find(' ') > name_end) {
        line.remove_prefix(name_end + 2);
    }
    return line.substr(0, line.find_last_not_of('\n') + 1);
}

} // namespace

struct LlamaCallbacks {
    static void on_log(ggml_log_level level, const char * text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR && listener != nullptr && listener->first_.empty()) {
            listener->first_ = message_of(text);
        }
        if (!is_quiet) {
            next_logger(level, text, next_logger_data);
        }
    }

    // ggml aborts if this returns.
    static void on_abort(const char * message) {
        if (listener != nullptr && listener->aborts_ == LlamaErrors::Aborts::become_exceptions) {
            throw std::runtime_error(std::string(message_of(message)));
        }
        if (next_abort_handler != nullptr) {
            next_abort_handler(message);
        } else {
            std::fprintf(stderr, "%s\n", message);
        }
    }

    static void install() {
        llama_log_get(&next_logger, &next_logger_data);
        llama_log_set(on_log, nullptr);
        next_abort_handler = ggml_set_abort_callback(on_abort);
        llama_backend_init();
    }
};

void log_as_llama(ggml_log_level level, const char * text, void * user) {
    LlamaCallbacks::on_log(level, text, user);
}

void set_llama_quiet(bool quiet) {
    is_quiet = quiet;
}

LlamaErrors::LlamaErrors(Aborts aborts) : aborts_(aborts), outer_(listener) {
    static std::once_flag installed;
    std::call_once(installed, LlamaCallbacks::install);
    listener = this;
}

LlamaErrors::~LlamaErrors() {
    listener = outer_;
}

std::string LlamaErrors::cause() const {
    return first_.empty() ? "llama.cpp gave no reason" : first_;
}

} // namespace ggml_paged
