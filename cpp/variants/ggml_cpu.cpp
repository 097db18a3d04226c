// This is libggml-cpu in a build for every x86-64 processor. As it is loaded, it opens the best of ggml's variants that
// lie beside it, and each of its functions then jumps to that variant's.
//
// ggml's own way to choose, ggml_backend_load_all, leaves no library for programs to link. It also looks beside the
// executable, which may be Python, and in the current folder.
#include <dlfcn.h>
#include <ggml.h>

#include <cstdio>
#include <filesystem>
#include <string>

namespace {

// Every function is this one if no variant loads. ggml then has no CPU back end, and says so when it needs one.
void * return_nothing() {
    return nullptr;
}

} // namespace

// A jump passes any arguments on, so the functions' types are not needed.
#define FUNCTION(name)                                                                                                 \
    extern "C" {                                                                                                       \
    [[gnu::used, gnu::visibility("hidden")]] void * (*name##_address)() = return_nothing;                              \
    }                                                                                                                  \
    asm(".pushsection .text; .globl " #name "; .type " #name ", @function; " #name ": endbr64; jmp *" #name            \
        "_address(%rip); .popsection");
#include "ggml-cpu-functions.inc"
#undef FUNCTION

namespace {

// The variant must call our ggml even if another's symbols are global, as llama-cpp-python makes its own.
int open_flags() {
    void * program = dlopen(nullptr, RTLD_NOW);
    const void * global = dlsym(program, "ggml_init");
    dlclose(program);
    return RTLD_NOW | (global != nullptr && global != reinterpret_cast<void *>(&ggml_init) ? RTLD_DEEPBIND : 0);
}

// A variant's score is 0 if the processor cannot run it.
void * open_best_variant(const std::filesystem::path & folder) {
    void * best = nullptr;
    int best_score = 0;
    const int flags = open_flags();
    for (const char * name : {GGML_PAGED_CPU_VARIANTS}) {
        void * variant = dlopen((folder / name).c_str(), flags);
        if (variant == nullptr) {
            std::fprintf(stderr, "ggml-paged: the installation is damaged: %s\n", dlerror());
            continue;
        }
        const int score = reinterpret_cast<int (*)()>(dlsym(variant, "ggml_backend_score"))();
        if (score > best_score) {
            best_score = score;
            std::swap(best, variant);
        }
        if (variant != nullptr) {
            dlclose(variant);
        }
    }
    return best;
}

[[gnu::constructor]] void choose_variant() {
    Dl_info self{};
    dladdr(reinterpret_cast<void *>(&choose_variant), &self);
    if (void * variant = open_best_variant(std::filesystem::path(self.dli_fname).parent_path())) {
#define FUNCTION(name) name##_address = reinterpret_cast<void * (*)()>(dlsym(variant, #name));
#include "ggml-cpu-functions.inc"
#undef FUNCTION
    }
}

} // namespace
