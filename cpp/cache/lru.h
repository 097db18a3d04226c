// Defines a map that keeps its entries in least recently used (LRU) order.
#pragma once

#include <cstdint>
#include <list>
#include <map>

namespace ggml_paged {

// The map adds up the bytes of its entries, and leaves eviction to its owner.
template <typename Key, typename Value>
class Lru {
public:
    struct Entry {
        Key key;
        Value value;
        int64_t bytes;
    };

    int64_t bytes() const { return bytes_; }
    bool has(const Key & key) const { return by_key_.count(key) > 0; }

    // `Key` must be a string for this method.
    bool has_key_starting_with(const Key & start) const {
        const auto next = by_key_.lower_bound(start);
        return next != by_key_.end() && next->first.compare(0, start.size(), start) == 0;
    }

    // Returns the entries, the least recently used first.
    const std::list<Entry> & entries() const { return entries_; }

    // Returns the first of the most recently used entries that together take at most `bytes`.
    auto newest_within(int64_t bytes) const {
        auto entry = entries_.end();
        while (entry != entries_.begin() && std::prev(entry)->bytes <= bytes) {
            bytes -= (--entry)->bytes;
        }
        return entry;
    }

    // Returns the key's entry, or null if there is none.
    const Entry * find(const Key & key) const {
        const auto found = by_key_.find(key);
        return found != by_key_.end() ? &*found->second : nullptr;
    }

    // Marks the key's entry as the most recently used and returns it, or returns null if there is none.
    const Entry * use(const Key & key) {
        const auto found = by_key_.find(key);
        if (found == by_key_.end()) {
            return nullptr;
        }
        entries_.splice(entries_.end(), entries_, found->second);
        return &*found->second;
    }

    // Makes the key's entry the next to be evicted, if there is one.
    void demote(const Key & key) {
        if (const auto found = by_key_.find(key); found != by_key_.end()) {
            entries_.splice(entries_.begin(), entries_, found->second);
        }
    }

    void add(Entry entry) {
        remove(entry.key);
        std::list<Entry> added;
        added.push_back(std::move(entry));
        by_key_.emplace(added.front().key, added.begin());
        bytes_ += added.front().bytes;
        entries_.splice(entries_.end(), added);
    }

    void remove(const Key & key) {
        if (const auto found = by_key_.find(key); found != by_key_.end()) {
            const auto entry = found->second;
            by_key_.erase(found);
            bytes_ -= entry->bytes;
            entries_.erase(entry);
        }
    }

private:
    std::list<Entry> entries_;
    std::map<Key, typename std::list<Entry>::iterator> by_key_;
    int64_t bytes_ = 0;
};

} // namespace ggml_paged
