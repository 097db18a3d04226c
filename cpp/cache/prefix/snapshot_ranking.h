// Ranks snapshots for eviction, by the prefill that each is expected to save for its bytes.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace ggml_paged {

// A forecast says where later prompts are likely to leave the text of the request that takes a snapshot.
struct Forecast {
    struct Point {
        int32_t length; // A later prompt could reuse this many tokens.
        double chance;  // This is relative to a chat's next turn, which has 1.
    };

    std::vector<Point> points;

    // True if another prompt has all the tokens of the snapshot that is being taken, and then differs.
    bool is_shared = false;

    // If the request has rewritten its chat's history from this token on, the old history will hardly come back.
    int32_t rewritten_from = INT32_MAX;
};

// The snapshots form a tree, in which a snapshot's parent is the next shorter snapshot of its prefix. As in Marconi
// (Pan et al., 2025), a snapshot saves the tokens between its parent and itself. So evicting one raises the worth of
// its children, and the snapshots along a prompt thin out evenly.
//
// That saving is multiplied by the chance that a request resumes from the snapshot. The latest request along a path
// sets the chances of all the snapshots on it, and they then halve at a steady pace.
class SnapshotRanking {
public:
    // A path has the names of the snapshots of one prefix, the shortest first.
    using Path = std::vector<std::string>;

    SnapshotRanking() = default;
    SnapshotRanking(const SnapshotRanking & other);
    SnapshotRanking & operator=(const SnapshotRanking &) = delete;

    bool has(const std::string & name, int32_t length) const;
    int64_t bytes() const { return bytes_; }

    // Returns the name of the snapshot that is worth least. There must be one.
    const std::string & least() const { return *order_.begin()->second->name; }

    // Adds a snapshot, which is worth nothing until it has been on a path. It replaces any other of this name.
    void add(const std::string & name, int32_t length, int64_t bytes);

    // The snapshot's parent takes over its children and its chance. Does nothing if there is no such snapshot.
    void remove(const std::string & name) noexcept;

    // Records that a request has reached the path's last snapshot. All snapshots together may take `capacity` bytes.
    void on_reach(const Path & path, const Forecast & forecast, int64_t capacity);

    // Records that a request has resumed from the path's last snapshot.
    void on_hit(const Path & path);

private:
    struct Entry;

    // The key is the logarithm of a snapshot's worth at time 0, and then a serial number that breaks ties.
    using Order = std::map<std::pair<double, int64_t>, Entry *>;

    struct Entry {
        int32_t length = 0;
        int64_t bytes = 0;
        const std::string * name = nullptr;
        Order::key_type rank;
        Entry * parent = nullptr;
        std::set<Entry *> children;
        double chance = 0;
        double time = 0;       // `chance` was set at this time.
        int32_t visitors = 0;  // This many requests have resumed from the snapshot. The count stops at 2.
        double popularity = 0; // This part of the chance comes from recent visitors.
    };

    std::vector<Entry *> link(const Path & path);
    void abandon(Entry & root);
    void rank(Entry & entry) noexcept;

    std::map<std::string, Entry> entries_;
    Order order_;
    int64_t bytes_ = 0;
    int64_t serial_ = 0;
    double now_ = 0; // Time is counted in half-lives.
};

} // namespace ggml_paged
