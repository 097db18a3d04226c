#include "cpp/scheduler/kv_manager.h"

#include "cpp/common/arithmetic.h"

#include <algorithm>

namespace ggml_paged {

Start start_from_index(const Tables & tables, const Request & request) {
    using Location = PrefixCache::Location;
    const int32_t block_size = tables.pool().block_size();
    // The last token is always computed, because its logits are needed.
    const int32_t max_blocks = (request.length() - 1) / block_size;
    const std::vector<Location> locations = tables.prefixes().locate(request.prefix, max_blocks);
    const int32_t blocks = tables.prefixes().longest_resumable(locations);
    Start start;
    start.tokens = blocks * block_size;
    start.blocks = ceil_div(request.length(), block_size) -
                   std::count(locations.begin(), locations.begin() + blocks, Location::in_use);
    start.shares = true;
    return start;
}

void consider_fork(const Tables & tables, const Request & request, int32_t sequence, int32_t tokens, Start & start) {
    if (tokens > start.tokens && tables.window() == 0) {
        start.tokens = tokens;
        start.fork_of = sequence;
        start.blocks = ceil_div(request.length(), tables.pool().block_size()) - tokens / tables.pool().block_size();
    }
}

} // namespace ggml_paged
