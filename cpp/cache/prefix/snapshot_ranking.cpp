#include "cpp/cache/prefix/snapshot_ranking.h"

#include <algorithm>
#include <cmath>

namespace ggml_paged {
namespace {

// This is the chance of an edit, which is spread evenly over a prompt's tokens.
constexpr double edit_chance = 0.1;

// A start that several prompts share keeps this chance. Each further visitor adds 1, which fades as their chats go on.
constexpr double shared_chance = 0.1;
constexpr double fading = 0.9;

// History that a chat has rewritten keeps this share of its chance.
constexpr double abandoned_share = 1.0 / 16;

// A chance halves while requests reach this many snapshots. More room can serve more chats, each of which then waits
// longer for its turn. Even in little room a chat must outlast the calls of its sub-agent.
double half_life(double room) {
    return 12 + room / 2;
}

} // namespace

SnapshotRanking::SnapshotRanking(const SnapshotRanking & other)
    : entries_(other.entries_), bytes_(other.bytes_), serial_(other.serial_), now_(other.now_) {
    for (auto & [name, entry] : entries_) {
        entry.name = &name;
        entry.children.clear();
        order_[entry.rank] = &entry;
    }
    for (auto & [name, entry] : entries_) {
        if (entry.parent != nullptr) {
            entry.parent = &entries_.at(*entry.parent->name);
            entry.parent->children.insert(&entry);
        }
    }
}

bool SnapshotRanking::has(const std::string & name, int32_t length) const {
    const auto found = entries_.find(name);
    return found != entries_.end() && found->second.length == length;
}

void SnapshotRanking::add(const std::string & name, int32_t length, int64_t bytes) {
    remove(name);
    Order added = {{{-HUGE_VAL, ++serial_}, nullptr}};
    auto & [key, entry] = *entries_.try_emplace(name).first;
    entry.length = length;
    entry.bytes = bytes;
    entry.name = &key;
    entry.rank = added.begin()->first;
    added.begin()->second = &entry;
    order_.merge(added);
    bytes_ += bytes;
}

void SnapshotRanking::remove(const std::string & name) noexcept {
    const auto found = entries_.find(name);
    if (found == entries_.end()) {
        return;
    }
    Entry & entry = found->second;
    for (Entry * child : entry.children) {
        child->parent = entry.parent;
        rank(*child);
    }
    if (Entry * parent = entry.parent) {
        parent->children.erase(&entry);
        parent->children.merge(entry.children);
        parent->chance += entry.chance * std::exp2(std::min(entry.time - parent->time, 0.0));
        rank(*parent);
    }
    bytes_ -= entry.bytes;
    order_.erase(entry.rank);
    entries_.erase(found);
}

// Makes each snapshot of the path the parent of the next. A snapshot that lies off the path keeps its parent, and so
// learns of a nearer one only when a request passes it again.
std::vector<SnapshotRanking::Entry *> SnapshotRanking::link(const Path & path) {
    std::vector<Entry *> linked;
    for (const std::string & name : path) {
        Entry & entry = entries_.at(name);
        if (Entry * parent = linked.empty() ? nullptr : linked.back(); parent != entry.parent) {
            if (parent != nullptr) {
                parent->children.insert(&entry);
            }
            if (entry.parent != nullptr) {
                entry.parent->children.erase(&entry);
            }
            entry.parent = parent;
        }
        linked.push_back(&entry);
    }
    return linked;
}

// Each point of the forecast gives its chance to the last snapshot at or before it. A snapshot's share of
// the edits goes by the gaps on both sides, because the gap after a recent snapshot has yet to grow.
void SnapshotRanking::on_reach(const Path & path, const Forecast & forecast, int64_t capacity) {
    const std::vector<Entry *> linked = link(path);
    Entry & last = *linked.back();
    now_ += 1 / half_life(static_cast<double>(capacity) / static_cast<double>(last.bytes));
    if (forecast.is_shared) {
        last.visitors = std::max(last.visitors, 2);
        last.popularity += 1;
    }
    for (size_t i = 0; i < linked.size(); ++i) {
        Entry & entry = *linked[i];
        const Entry * next = &entry != &last ? linked[i + 1] : nullptr;
        if (entry.length >= forecast.rewritten_from) {
            for (Entry * child : entry.children) {
                if (child != next) {
                    abandon(*child);
                }
            }
        }
        entry.popularity *= fading;
        entry.time = now_;
        entry.chance = entry.visitors >= 2 ? shared_chance + entry.popularity : 0;
        const int32_t before = entry.length - (i > 0 ? linked[i - 1]->length : 0);
        const int32_t after = next != nullptr ? next->length - entry.length : before;
        entry.chance += edit_chance * (before + after) / 2 / last.length;
        for (const auto & [length, chance] : forecast.points) {
            entry.chance += entry.length <= length && (next == nullptr || length < next->length) ? chance : 0;
        }
        rank(entry);
    }
}

// A snapshot's first visitor is most likely the chat that left it, and says nothing of other chats.
void SnapshotRanking::on_hit(const Path & path) {
    const std::vector<Entry *> linked = link(path);
    Entry & last = *linked.back();
    last.visitors = std::min(last.visitors + 1, 2);
    if (last.visitors == 2) {
        last.popularity += 1;
        last.chance += 1;
    }
    for (Entry * entry : linked) {
        entry->time = now_;
        rank(*entry);
    }
}

void SnapshotRanking::abandon(Entry & root) {
    for (std::vector<Entry *> left = {&root}; !left.empty();) {
        Entry & entry = *left.back();
        left.pop_back();
        left.insert(left.end(), entry.children.begin(), entry.children.end());
        entry.chance *= abandoned_share;
        rank(entry);
    }
}

// All chances halve at one pace, so the order stays right as time passes.
void SnapshotRanking::rank(Entry & entry) noexcept {
    const int32_t saved = entry.length - (entry.parent != nullptr ? entry.parent->length : 0);
    Order::node_type node = order_.extract(entry.rank);
    entry.rank.first = std::log2(entry.chance * saved / static_cast<double>(entry.bytes)) + entry.time;
    node.key() = entry.rank;
    order_.insert(std::move(node));
}

} // namespace ggml_paged
