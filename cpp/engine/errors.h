// llama.cpp tells why it failed only in its log, and meets some damaged files with an abort.
#pragma once

#include <string>

namespace ggml_paged {

void set_llama_quiet(bool quiet);

// Collects the errors that llama.cpp logs on this thread while it lives.
class LlamaErrors {
public:
    enum class Aborts : bool { stand, become_exceptions };

    // Let aborts become exceptions only around a call that works on this thread alone, and that either changes nothing
    // or builds an object that is thrown away if it fails.
    explicit LlamaErrors(Aborts aborts = Aborts::stand);
    LlamaErrors(const LlamaErrors &) = delete;
    LlamaErrors & operator=(const LlamaErrors &) = delete;
    ~LlamaErrors();

    // The first error logged, which is the cause of those after it.
    std::string cause() const;

private:
    friend struct LlamaCallbacks;

    Aborts aborts_;
    std::string first_;
};

} // namespace ggml_paged
