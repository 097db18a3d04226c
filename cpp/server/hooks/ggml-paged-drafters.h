// Implements Drafters. The drafters' types are private to common/speculative.cpp, so this is compiled there.
#pragma once

#include "cpp/server/drafters.h"

#include <algorithm>
#include <list>
#include <utility>

namespace ggml_paged {
namespace hooks {

// The drafter ngram-mod, with a table for each salt and for each private request in place of its one table.
class SaltedNgramMod final : public common_speculative_impl_ngram_mod {
    using Base = common_speculative_impl_ngram_mod;

public:
    explicit SaltedNgramMod(const Base & stock)
        : Base(stock), order_(static_cast<uint16_t>(mod.get_n())), entries_(mod.size()), owners_(n_seq),
          tables_(n_seq) {
        salted_.emplace_back("", std::make_shared<common_ngram_mod>(std::exchange(mod, {order_, 1})));
    }

    void set_owner(llama_seq_id slot, const Scope & scope) {
        owners_[slot] = scope;
        tables_[slot] = nullptr;
    }

    void erase(const std::string & salt) {
        for (const auto & [its_salt, table] : salted_) {
            if (its_salt == salt) {
                table->reset();
            }
        }
    }

    void begin(llama_seq_id slot, const llama_tokens & prompt) override {
        tables_[slot] = table_for(owners_[slot]);
        sinfos[slot] = {};
        with_table_of(slot, [&] { Base::begin(slot, prompt); });
    }

    void draft(common_speculative_draft_params_vec & slots) override {
        for (llama_seq_id slot = 0; slot < static_cast<llama_seq_id>(n_seq); ++slot) {
            if (slots[slot].drafting) {
                with_table_of(slot, [&] { draft_one(slot, slots[slot]); });
            }
        }
    }

    void accept(llama_seq_id slot, uint16_t accepted, bool is_other) override {
        with_table_of(slot, [&] { Base::accept(slot, accepted, is_other); });
    }

private:
    using Table = std::shared_ptr<common_ngram_mod>;

    // A table takes 16 MiB.
    static constexpr size_t max_tables = 16;

    // Returns null if all the tables that there may be are in use. The request then gets no drafts from this drafter.
    Table table_for(const Scope & scope) {
        const auto is_its = [&](const auto & entry) { return scope.shares && entry.first == scope.salt; };
        if (const auto own = std::find_if(salted_.begin(), salted_.end(), is_its); own != salted_.end()) {
            salted_.splice(salted_.end(), salted_, own);
            return own->second;
        }
        const auto is_private = [](const Table & table) { return table.use_count() == 1; };
        if (salted_.size() + std::count_if(tables_.begin(), tables_.end(), is_private) >= max_tables) {
            const auto is_idle = [](const auto & entry) { return entry.second.use_count() == 1; };
            const auto oldest = std::find_if(salted_.begin(), salted_.end(), is_idle);
            if (oldest == salted_.end()) {
                return nullptr;
            }
            salted_.erase(oldest);
        }
        Table table = std::make_shared<common_ngram_mod>(order_, entries_);
        if (scope.shares) {
            salted_.emplace_back(scope.salt, table);
        }
        return table;
    }

    template <typename Body>
    void with_table_of(llama_seq_id slot, const Body & body) {
        if (const Table & table = tables_[slot]) {
            std::swap(mod, *table);
            const auto swap_back = [&](common_ngram_mod * own) { std::swap(mod, *own); };
            const std::unique_ptr<common_ngram_mod, decltype(swap_back)> guard(table.get(), swap_back);
            body();
        }
    }

    uint16_t order_;
    size_t entries_;
    std::list<std::pair<std::string, Table>> salted_; // The least recently used table comes first.
    std::vector<Scope> owners_;                       // [slot]
    std::vector<Table> tables_;                       // [slot]
};

// The drafters ngram-map-k, ngram-map-k4v and MTP keep state that goes with a slot's KV. ngram-cache keeps all that a
// slot has seen, and may write it to a file, so it keeps only the text of requests without a salt.
class ServerDrafters final : public Drafters {
public:
    explicit ServerDrafters(common_speculative & drafters) : drafters_(drafters), is_secret_(drafters.dparams.size()) {
        for (std::unique_ptr<common_speculative_impl> & drafter : drafters.impls) {
            if (auto * stock = dynamic_cast<common_speculative_impl_ngram_mod *>(drafter.get())) {
                drafter = std::make_unique<SaltedNgramMod>(*stock);
            }
        }
    }

    ~ServerDrafters() override {
        for (size_t slot = 0; slot < is_secret_.size(); ++slot) {
            on_end(static_cast<int32_t>(slot));
        }
    }

    void on_start(int32_t slot, const Scope & scope) override {
        is_secret_[slot] = !scope.shares || !scope.salt.empty();
        if (is_secret_[slot]) {
            clear_ngram_cache(slot);
        }
        for_each<SaltedNgramMod>([&](auto & drafter) { drafter.set_owner(slot, scope); });
    }

    void on_end(int32_t slot) override {
        if (is_secret_[slot]) {
            clear_ngram_cache(slot);
        }
        for_each<SaltedNgramMod>([&](auto & drafter) { drafter.set_owner(slot, {}); });
    }

    void clear(int32_t slot) override {
        restart_ngram_maps(slot, {});
        for_each<common_speculative_impl_draft_mtp>(
            [&](auto & drafter) { std::fill(drafter.pending_h[slot].begin(), drafter.pending_h[slot].end(), 0.0F); });
    }

    // An n-gram map holds places in the slot's tokens, and aborts the process if there are fewer than before.
    void on_shift(int32_t slot, const std::vector<int32_t> & tokens) override { restart_ngram_maps(slot, tokens); }

    void erase(int32_t slot, const std::string & salt) override {
        clear(slot);
        clear_ngram_cache(slot);
        for_each<SaltedNgramMod>([&](auto & drafter) { drafter.erase(salt); });
    }

private:
    template <typename Drafter, typename Visit>
    void for_each(const Visit & visit) {
        for (const std::unique_ptr<common_speculative_impl> & drafter : drafters_.impls) {
            if (auto * found = dynamic_cast<Drafter *>(drafter.get())) {
                visit(*found);
            }
        }
    }

    void restart_ngram_maps(int32_t slot, const llama_tokens & tokens) {
        for_each<common_speculative_impl_ngram_map_k>([&](auto & drafter) {
            common_ngram_map & map = drafter.config[slot];
            map = common_ngram_map(map.size_key, map.size_value, map.key_only, map.min_hits);
            common_ngram_map_begin(map, tokens);
        });
    }

    void clear_ngram_cache(int32_t slot) {
        for_each<common_speculative_impl_ngram_cache>(
            [&](auto & drafter) { drafter.sinfos[slot].ngram_cache_context = {}; });
    }

    common_speculative & drafters_;
    std::vector<bool> is_secret_; // [slot] True if the slot's latest request had a salt, or was private.
};

} // namespace hooks

// NOLINTNEXTLINE(misc-definitions-in-headers): one file includes this header
std::unique_ptr<Drafters> drafters_of(common_speculative & drafters) {
    return std::make_unique<hooks::ServerDrafters>(drafters);
}

} // namespace ggml_paged
