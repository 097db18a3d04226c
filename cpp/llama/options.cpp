#include "cpp/llama/options.h"

#include "cpp/cache/pool.h"
#include "cpp/common/error.h"

#include <llama-impl.h>

#include <atomic>
#include <cstdlib>
#include <string_view>

namespace ggml_paged {
namespace {

enum class Flag : uint8_t { unset, off, on };

std::atomic<Flag> flag{Flag::unset};
std::atomic<Flag> exact_flag{Flag::unset};
std::atomic<Flag> on_demand_flag{Flag::unset};
std::atomic<bool> stock_is_unified{false};
std::atomic<int32_t> block_size_flag{default_block_size};

// llama_context_params cannot gain fields without breaking programs that declare the struct themselves, as ctypes users
// do. So init_context passes the options to the hooks in this thread-local variable.
thread_local const Options * options_in_force = nullptr;

// A command-line flag overrides its environment variable. The variable takes the same words as the boolean options of
// llama.cpp's programs.
bool is_on(Flag set, const char * variable) {
    if (set != Flag::unset) {
        return set == Flag::on;
    }
    const char * given = std::getenv(variable);
    const std::string_view value = given != nullptr ? given : "";
    if (value == "1" || value == "on" || value == "true" || value == "enabled") {
        return true;
    }
    if (!(value.empty() || value == "0" || value == "off" || value == "false" || value == "disabled")) {
        LLAMA_LOG_WARN("ggml-paged: %s is '%s', which is neither 1 nor 0; taking it for 0\n", variable, given);
    }
    return false;
}

// A KV cache of any size that llama.cpp makes must be a whole number of blocks.
void check_block_size(int32_t block_size) {
    if (block_size < 1 || cell_padding % block_size != 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "block_size is ", block_size, " but must be a power of two up to ",
             cell_padding);
    }
}

} // namespace

Options default_options() {
    const bool exact = flag != Flag::off && is_on(exact_flag, "LLAMA_KV_EXACT");
    return {exact || is_on(flag, "LLAMA_KV_PAGED"),
            exact,
            is_on(on_demand_flag, "LLAMA_KV_ON_DEMAND"),
            block_size_flag,
            INT32_MAX,
            stock_is_unified};
}

void enable_by_default(bool enabled) {
    flag = enabled ? Flag::on : Flag::off;
}

void set_exact_by_default(bool exact) {
    exact_flag = exact ? Flag::on : Flag::off;
    if (exact) {
        enable_by_default(true);
    }
}

void set_on_demand_by_default(bool on_demand) {
    on_demand_flag = on_demand ? Flag::on : Flag::off;
}

void set_default_block_size(int32_t block_size) {
    check_block_size(block_size);
    block_size_flag = block_size;
}

void set_stock_is_unified(bool is_unified) {
    stock_is_unified = is_unified;
}

Options current_options() {
    return options_in_force != nullptr ? *options_in_force : default_options();
}

llama_context * init_context(llama_model & model, const llama_context_params & params, const Options & options) {
    check_block_size(options.block_size);
    struct Scope {
        explicit Scope(const Options & given) { options_in_force = &given; }
        Scope(const Scope &) = delete;
        Scope & operator=(const Scope &) = delete;
        ~Scope() { options_in_force = nullptr; }
    };
    const Scope scope(options);
    return llama_init_from_model(&model, params);
}

} // namespace ggml_paged
