#include "cpp/cache/swap/swap.h"

#include "cpp/common/arguments.h"
#include "cpp/common/file.h"
#include "cpp/common/stopwatch.h"

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr int64_t max_store_bytes = int64_t{1} << 44;

// Updates a moving average, so that one slow call, such as the first, does not decide the estimate.
void blend(double & estimate, double measured) {
    estimate += (measured - estimate) / 8;
}

// A block in host memory has three allocations: its KV, and its entries in the LRU's list and map.
constexpr int64_t host_entry_bytes = 176;

} // namespace

Swap::Swap(const ggml_paged_swap_params & params, std::shared_ptr<StoreFolder> folder, int32_t block_size,
           PrefixTree & tree, Warnings & warnings)
    : params_(params), block_size_(block_size), tree_(tree), warnings_(warnings) {
    require_range(static_cast<int64_t>(params.block_bytes), 1, int64_t{1} << 32, "block_bytes");
    require_at_least(params.host_bytes, 0, "host_bytes");
    if (params.read == nullptr || params.write == nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "swapping needs both `read` and `write`");
    }
    if (params.store_path == nullptr) {
        return;
    }
    require_at_least(params.store_bytes, 1, "store_bytes");
    require_within_limit(params.store_bytes, max_store_bytes, "store_bytes");
    if (*params.store_path == '\0' || params.model_id == nullptr || *params.model_id == '\0') {
        fail(GGML_PAGED_INVALID_ARGUMENT, "a prefix store needs a path and a model_id, neither empty");
    }
    const bool opens_folder = folder == nullptr;
    if (opens_folder) {
        folder = std::make_shared<StoreFolder>(path_from_utf8(params.store_path), params.store_bytes);
    }
    store_ = std::make_unique<Store>(folder, store_model(params.model_id, block_size), params.block_bytes, warnings);
    const std::string name = "the prefix store " + folder->path().u8string();
    if (opens_folder && folder->had_unfinished_write()) {
        warnings.add(name + " held a write that was never finished");
    }
    if (opens_folder && store_->is_foreign()) {
        warnings.add(name + " is from another model, KV type, block size or mode");
    }
}

Swap::~Swap() {
    for (const auto & entry : host_.entries()) {
        release(*entry.value.node);
    }
}

void Swap::note_token_seconds(double seconds) {
    const double measured = seconds * block_size_;
    block_seconds_ = block_seconds_ == 0 ? measured : block_seconds_ + (measured - block_seconds_) / 4;
}

// Swapping in takes about as long as swapping out, hence the factor of 2. A tier that is skipped gets no new timings,
// so its estimate is lowered a little each time, until the tier is tried again.
bool Swap::is_faster_than_recompute(double & tier_seconds) const {
    if (params_.always || block_seconds_ == 0 || 2 * tier_seconds < block_seconds_) {
        return true;
    }
    tier_seconds *= 0.99;
    return false;
}

bool Swap::belongs_in_host() {
    return always_uses_host_ || is_faster_than_recompute(copy_seconds_);
}

bool Swap::belongs_in_store(const Node & node) {
    return store_ && node.storable && !store_->has_block(node.hash) && is_faster_than_recompute(disk_seconds_);
}

// A block that host memory could not hold beside the nodes of its prefix would only push out all the others.
bool Swap::fits_in_host(const Node & node) const {
    return static_cast<int64_t>(params_.block_bytes) + host_entry_bytes + node.blocks * KeptNodes::bytes_of(node) <=
           params_.host_bytes;
}

// The pool evicts a prefix from its tail. A block that is in host memory already counts as used now, so that host
// memory also evicts the tail first.
void Swap::swap_out(Node & node) {
    host_.use(node.hash);
    const bool to_host = fits_in_host(node);
    if (has(node.hash) || !(to_host ? belongs_in_host() : belongs_in_store(node))) {
        return;
    }
    std::optional<std::string> content = copy_out(node);
    if (content && to_host) {
        add_to_host(node, std::move(*content));
    } else if (content) {
        write_to_store(node, *content);
    }
}

std::optional<std::string> Swap::copy_out(const Node & node) {
    const double start = now_in_seconds();
    std::string content(params_.block_bytes, '\0');
    if (!params_.read(params_.user, node.block, content.data())) {
        warnings_.add("a block could not be copied out of the pool");
        return std::nullopt;
    }
    blend(copy_seconds_, now_in_seconds() - start);
    bytes_out_ += static_cast<int64_t>(params_.block_bytes);
    return content;
}

void Swap::add_to_host(Node & node, std::string content) {
    const int64_t bytes = static_cast<int64_t>(content.size()) + host_entry_bytes;
    host_.add({node.hash, {&node, std::move(content)}, bytes});
    PrefixTree::retain(&node);
    nodes_.add(&node);
    while (host_bytes() > params_.host_bytes) {
        evict_from_host();
    }
}

void Swap::release(Node & node) noexcept {
    nodes_.remove(&node);
    tree_.release(&node);
}

// Evicts the least recently used block from host memory, to the store if it belongs there.
void Swap::evict_from_host() {
    const HostBlock & oldest = host_.entries().front().value;
    try_or_skip([&] {
        if (belongs_in_store(*oldest.node)) {
            write_to_store(*oldest.node, oldest.content);
        }
    });
    drop_from_host(*oldest.node);
}

// Returns null if host memory lacks the block. A lookup counts as a use in the LRU order.
const Swap::HostBlock * Swap::find_in_host(const Node & node) {
    const auto * entry = host_.use(node.hash);
    return entry != nullptr && entry->value.node == &node ? &entry->value : nullptr;
}

void Swap::drop_from_host(const Node & node) {
    if (const HostBlock * held = find_in_host(node)) {
        Node * const dropped = held->node;
        host_.remove(node.hash);
        release(*dropped);
    }
}

void Swap::write_to_store(const Node & node, const std::string & content) {
    const double start = now_in_seconds();
    store_->write_block(node, content);
    blend(disk_seconds_, copy_seconds_ + now_in_seconds() - start);
}

// A block is of no use without the blocks before it. So the head of each prefix is written first, in case the process
// is killed or the store fills. Heads are then marked as the most recently used, so that they are evicted last.
void Swap::save(std::vector<const Node *> nodes, int64_t max_bytes) {
    for (const auto & entry : host_.entries()) {
        if (entry.value.node->block < 0) {
            nodes.push_back(entry.value.node);
        }
    }
    nodes.erase(std::remove_if(nodes.begin(), nodes.end(), [](const Node * node) { return !node->storable; }),
                nodes.end());
    std::sort(nodes.begin(), nodes.end(), [](const Node * a, const Node * b) { return a->blocks < b->blocks; });

    size_t saved = 0;
    for (int64_t bytes_left = max_bytes; saved < nodes.size(); ++saved) {
        const Node & node = *nodes[saved];
        bytes_left -= store_->block_file_bytes(node);
        if (bytes_left < 0 && saved > 0) { // Always try one block, so that a store that is too small gives a warning.
            break;
        }
        if (store_->touch_block(node.hash)) {
            continue;
        }
        const std::optional<std::string> content = node.block >= 0 ? copy_out(node) : fetch(node);
        if (content) {
            write_to_store(node, *content);
        }
    }
    while (saved > 0) {
        store_->touch_block(nodes[--saved]->hash);
    }
}

std::optional<std::string> Swap::fetch(const Node & node) {
    if (const HostBlock * held = find_in_host(node)) {
        return held->content;
    }
    return store_ ? store_->read_block(node) : std::nullopt;
}

bool Swap::swap_in(const std::string & content, int32_t block) {
    if (!params_.write(params_.user, block, content.data())) {
        warnings_.add("a block could not be copied into the pool");
        return false;
    }
    bytes_in_ += static_cast<int64_t>(content.size());
    return true;
}

void Swap::add_to(ggml_paged_cache_stats & stats) const {
    stats.swapped_out_bytes = bytes_out_;
    stats.swapped_in_bytes = bytes_in_;
    stats.host_bytes = host_bytes();
    stats.store_bytes = store_ ? store_->folder()->bytes() : 0;
}

} // namespace ggml_paged
