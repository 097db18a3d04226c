#include "cpp/scheduler/request.h"

#include "cpp/common/arguments.h"

#include <random>

namespace ggml_paged {
namespace {

constexpr int32_t max_stop_tokens = 1 << 16;

ggml_paged_prefix prefix_of(const ggml_paged_request & request) {
    require_array(request.prompt, request.prompt_length, "prompt");
    if (request.prompt_length == 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the prompt is empty: it needs at least one token");
    }
    return {0,
            request.prompt,
            request.prompt_length,
            request.input_count,
            request.inputs,
            request.scope,
            request.scope_bytes};
}

} // namespace

std::string private_scope() {
    std::random_device random;
    const uint32_t words[] = {random(), random(), random(), random()};
    return {reinterpret_cast<const char *>(words), sizeof(words)};
}

Request::Request(const ggml_paged_request & given)
    : prefix(Prefix::from(prefix_of(given))), prompt_length(given.prompt_length), max_tokens(given.max_tokens),
      priority(given.priority), parent(given.parent), keep(given.keep), share(given.share) {
    require_array(given.stop_tokens, given.stop_token_count, "stop_tokens");
    require_within_limit(given.stop_token_count, max_stop_tokens, "stop_token_count");
    require_at_least(given.max_tokens, 1, "max_tokens");
    require_range(given.priority, -max_priority, max_priority, "priority");
    stop_tokens.assign(given.stop_tokens, given.stop_tokens + given.stop_token_count);
    if (!given.share) {
        prefix.scope = private_scope();
        prefix.storable = false;
    }
}

bool Request::stopped() const {
    const bool at_stop_token =
        std::find(stop_tokens.begin(), stop_tokens.end(), prefix.tokens.back()) != stop_tokens.end();
    return generated() > 0 && (at_stop_token || (stops_at_max && generated() == max_tokens));
}

} // namespace ggml_paged
