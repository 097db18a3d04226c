// Captures llama.cpp's reasons for failing. llama.cpp gives them only in its log, and aborts on some damaged files.
#pragma once

#include <ggml.h>

#include <string>

namespace ggml_paged {

// With `quiet`, llama.cpp's log lines are no longer passed on to the previous logger.
void set_llama_quiet(bool quiet);

// Treats a line as llama.cpp's own. It is the logger for a library that has a log apart from llama.cpp's.
void log_as_llama(ggml_log_level level, const char * text, void * user);

// While an object of this class lives, it records the first error that llama.cpp logs on this thread.
class LlamaErrors {
public:
    enum class Aborts : bool { end_the_process, become_exceptions };

    // Let aborts become exceptions only around a call that works on this thread alone, and that either changes nothing
    // or builds an object that is thrown away if it fails.
    explicit LlamaErrors(Aborts aborts = Aborts::end_the_process);
    LlamaErrors(const LlamaErrors &) = delete;
    LlamaErrors & operator=(const LlamaErrors &) = delete;
    ~LlamaErrors();

    // Returns the first error that was logged, which is the cause of any later errors.
    std::string cause() const;

private:
    friend struct LlamaCallbacks;

    Aborts aborts_;
    LlamaErrors * outer_; // This object listened before, and listens again afterwards.
    std::string first_;
};

} // namespace ggml_paged
