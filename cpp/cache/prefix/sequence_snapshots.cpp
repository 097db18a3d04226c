#include "cpp/cache/prefix/sequence_snapshots.h"

#include "cpp/cache/prefix/prefix_cache.h"
#include "cpp/common/hash.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {
namespace {

std::string hash_of(const std::string & text) {
    return hexadecimal(hash_bytes(0, text.data(), text.size()));
}

std::string whole_key_of(const Prefix & prefix) {
    return prefix.key_of(0, prefix.length());
}

} // namespace

SequenceSnapshots::SequenceSnapshots(PrefixCache & index, std::unique_ptr<SequenceState> memory, int64_t max_bytes,
                                     int32_t max_length)
    : index_(index), memory_(std::move(memory)), name_start_(hash_of(memory_->id()) + "-"), max_bytes_(max_bytes),
      max_length_(max_length) {
    if (store() != nullptr) {
        for (const auto & [name, key] : store()->snapshot_keys(name_start_)) {
            if (std::optional<Prefix> prefix = Prefix::of_first_key(key)) {
                prefixes_[name] = std::move(*prefix);
            }
        }
    }
}

Store * SequenceSnapshots::store() const {
    return index_.swap() != nullptr ? index_.swap()->store() : nullptr;
}

bool SequenceSnapshots::has(const std::string & name) const {
    return in_host_.has(name) || (store() != nullptr && store()->has_snapshot(name));
}

int32_t SequenceSnapshots::resumable_tokens(const Prefix & prefix, int32_t common, int32_t length) const {
    if (common == length || !memory_->is_required()) {
        return prefix.whole_inputs_within(common);
    }
    return index_.snapshots()->longest(prefix, common, [](int32_t) { return true; });
}

SequenceSnapshots::Match SequenceSnapshots::find(const Prefix & prefix, int32_t max_tokens) const {
    Match best;
    for (const auto & [name, saved] : prefixes_) {
        const int32_t common = prefix.common_length(saved);
        if (common < best.tokens || !is_worth_restoring(common, saved.length()) || saved.length() > max_length_ ||
            !has(name)) {
            continue;
        }
        const int32_t tokens = resumable_tokens(prefix, std::min(common, max_tokens), saved.length());
        if (std::pair(tokens, best.length) > std::pair(best.tokens, saved.length())) {
            best = {name, saved.length(), tokens};
        }
    }
    return best;
}

int32_t SequenceSnapshots::known_tokens(const Prefix & prefix) const {
    int32_t most = 0;
    for (const auto & [name, saved] : prefixes_) {
        most = std::max(most, prefix.common_length(saved));
    }
    return most;
}

// The new snapshot replaces those in host memory that are only its start. Room is made before the copy, so that the
// budget holds even for a moment, unless the copy is on its way to the store.
void SequenceSnapshots::take(int32_t sequence, const Prefix & prefix, int32_t length) {
    if (const Match match = find(prefix, length); match.tokens == length) {
        in_host_.use(match.name);
        return;
    }
    const auto bytes = static_cast<int64_t>(memory_->size(sequence));
    if (bytes > max_bytes_ && (store() == nullptr || !prefix.storable)) {
        return;
    }
    drop_starts_of(prefix, 0, length);
    make_room(bytes);
    std::optional<std::string> content = memory_->snapshot_of(sequence);
    if (!content) {
        index_.warnings().add("a snapshot could not be taken");
        return;
    }
    const std::string key = prefix.key_of(0, length);
    const std::string name = name_start_ + hash_of(key);
    if (prefixes_.count(name) == 0 || whole_key_of(prefixes_[name]) == key) { // Else another prefix has this hash.
        (prefixes_[name] = Prefix::of_first_key(key).value_or(Prefix())).storable = prefix.storable;
        bytes_out_ += bytes;
        if (bytes <= max_bytes_) {
            in_host_.add({name, std::move(*content), bytes});
        } else {
            write_to_store(name, *content);
        }
    }
    forget_lost_prefixes();
}

// Drops from host memory the snapshots that are a start of the prefix, and whose length lies between the two.
void SequenceSnapshots::drop_starts_of(const Prefix & prefix, int32_t above, int32_t below) {
    for (const auto & [name, saved] : prefixes_) {
        if (above < saved.length() && saved.length() < below && prefix.common_length(saved) == saved.length()) {
            in_host_.remove(name);
        }
    }
}

// Evicts nothing if the whole budget is too small.
void SequenceSnapshots::make_room(int64_t bytes) {
    while (bytes <= max_bytes_ && in_host_.bytes() > max_bytes_ - bytes) {
        const std::string name = in_host_.entries().front().key;
        write_to_store(name, in_host_.entries().front().value);
        in_host_.remove(name);
    }
}

void SequenceSnapshots::write_to_store(const std::string & name, const std::string & content) {
    if (const Prefix & prefix = prefixes_.at(name);
        store() != nullptr && prefix.storable && !store()->touch_snapshot(name)) {
        store()->write_snapshot(name, whole_key_of(prefix), content);
    }
}

void SequenceSnapshots::forget_lost_prefixes() {
    for (auto entry = prefixes_.begin(); entry != prefixes_.end();) {
        entry = has(entry->first) ? std::next(entry) : prefixes_.erase(entry);
    }
}

// A snapshot that the memory refuses is not tried again. Its file stays, because it may suit a context of another size.
bool SequenceSnapshots::restore(int32_t sequence, const Match & match) {
    if (!has(match.name)) {
        return false;
    }
    const auto * held = in_host_.use(match.name);
    const std::optional<std::string> stored =
        held == nullptr ? store()->read_snapshot(match.name, whole_key_of(prefixes_.at(match.name))) : std::nullopt;
    const std::string * content = held != nullptr ? &held->value : stored ? &*stored : nullptr;
    if (content == nullptr) {
        return false;
    }
    if (!memory_->write(sequence, match.length, *content)) {
        index_.warnings().add("a snapshot could not be restored");
        in_host_.remove(match.name);
        prefixes_.erase(match.name);
        return false;
    }
    bytes_in_ += static_cast<int64_t>(content->size());
    if (!is_mostly_lost(match.tokens, match.length)) { // The sequence will leave a snapshot of those tokens too.
        in_host_.demote(match.name);
    }
    return true;
}

void SequenceSnapshots::discard(const Prefix & prefix, int32_t spared) {
    drop_starts_of(prefix, spared, INT32_MAX);
    forget_lost_prefixes();
}

// As with blocks, a snapshot of another prompt stays if it has less than a further block in common with the prefix.
void SequenceSnapshots::erase(const Prefix & prefix, int32_t spared) {
    for (const auto & [name, saved] : prefixes_) {
        const int32_t common = prefix.common_length(saved);
        if (common > spared && (common == std::min(prefix.length(), saved.length()) ||
                                common / index_.block_size() > spared / index_.block_size())) {
            in_host_.remove(name);
            if (store() != nullptr) {
                store()->remove_snapshot(name);
            }
        }
    }
    forget_lost_prefixes();
}

void SequenceSnapshots::save(int64_t max_bytes) {
    for (auto entry = in_host_.newest_within(max_bytes); entry != in_host_.entries().end(); ++entry) {
        write_to_store(entry->key, entry->value);
    }
}

void SequenceSnapshots::add_to(ggml_paged_cache_stats & stats) const {
    stats.host_bytes = in_host_.bytes();
    stats.swapped_out_bytes = bytes_out_;
    stats.swapped_in_bytes = bytes_in_;
}

} // namespace ggml_paged
