// Changes the server's drafters. Their types are private to common/speculative.cpp, so this is compiled there.
#pragma once

#include "cpp/server/drafts/default_drafter.h"
#include "cpp/server/drafts/salted_tables.h"

#include <algorithm>
#include <utility>

namespace ggml_paged::hooks {

// The drafter ngram-mod, with a table for each salt and for each private request in place of its one table.
struct SaltedNgramMod final : common_speculative_impl_ngram_mod {
    using Base = common_speculative_impl_ngram_mod;
    explicit SaltedNgramMod(const Base & stock)
        : Base(stock), tables(n_seq, std::exchange(mod, {static_cast<uint16_t>(mod.get_n()), 1})) {}

    void begin(llama_seq_id slot, const llama_tokens & prompt) override {
        tables.open(slot);
        sinfos[slot] = {};
        tables.lend(slot, mod, [&] { Base::begin(slot, prompt); });
    }

    void draft(common_speculative_draft_params_vec & slots) override {
        for (llama_seq_id slot = 0; slot < static_cast<llama_seq_id>(n_seq); ++slot) {
            if (slots[slot].drafting) {
                tables.lend(slot, mod, [&] { draft_one(slot, slots[slot]); });
            }
        }
    }

    void accept(llama_seq_id slot, uint16_t accepted, bool is_other) override {
        tables.lend(slot, mod, [&] { Base::accept(slot, accepted, is_other); });
    }

    SaltedTables<common_ngram_mod> tables;
};

struct PlannedDrafts final : common_speculative_impl_ngram_simple {
    using Base = common_speculative_impl_ngram_simple;
    PlannedDrafts(const Base & stock, SlotDrafts & given) : Base(stock), drafts(given) {}

    void draft(common_speculative_draft_params_vec & slots) override {
        for (llama_seq_id slot = 0; slot < static_cast<llama_seq_id>(n_seq); ++slot) {
            if (slots[slot].drafting) {
                *slots[slot].result = drafts.take(slot, slots[slot].n_max);
            }
        }
    }

    void accept(llama_seq_id slot, uint16_t accepted, bool /*is_other*/) override { drafts.accept(slot, accepted); }

    SlotDrafts & drafts;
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
        set_owner(slot, scope);
    }

    void on_end(int32_t slot) override { set_owner(slot, {}); }

    void clear(int32_t slot) override {
        set_tokens(slot, {});
        for_each<common_speculative_impl_draft_mtp>(
            [&](auto & drafter) { std::fill(drafter.pending_h[slot].begin(), drafter.pending_h[slot].end(), 0.0F); });
    }

    std::string state(int32_t slot) const override {
        std::vector<uint8_t> bytes;
        common_speculative_get_state(&drafters_, slot, bytes);
        return {bytes.begin(), bytes.end()};
    }

    void set_state(int32_t slot, const std::string & bytes) override {
        common_speculative_set_state(&drafters_, slot, {bytes.begin(), bytes.end()});
    }

    // An n-gram map holds places in the slot's tokens, and aborts the process if there are fewer than before.
    void set_tokens(int32_t slot, const std::vector<int32_t> & tokens) override {
        for_each<common_speculative_impl_ngram_map_k>([&](auto & drafter) {
            common_ngram_map & map = drafter.config[slot];
            map = common_ngram_map(map.size_key, map.size_value, map.key_only, map.min_hits);
            common_ngram_map_begin(map, tokens);
        });
    }

    int32_t exchange_mtp_limit(int32_t drafts) override {
        for_each<common_speculative_impl_draft_mtp>([&](auto & drafter) { std::swap(drafter.params.n_max, drafts); });
        return drafts;
    }

    void erase(int32_t slot, const std::string & salt) override {
        clear(slot);
        clear_ngram_cache(slot);
        for_each<SaltedNgramMod>([&](auto & drafter) { drafter.tables.erase(salt); });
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

    void set_owner(int32_t slot, const Scope & owner) {
        if (is_secret_[slot]) {
            clear_ngram_cache(slot);
        }
        for_each<SaltedNgramMod>([&](auto & drafter) { drafter.tables.set_owner(slot, owner); });
    }

    void clear_ngram_cache(int32_t slot) {
        for_each<common_speculative_impl_ngram_cache>(
            [&](auto & drafter) { drafter.sinfos[slot].ngram_cache_context = {}; });
    }

    common_speculative & drafters_;
    std::vector<bool> is_secret_; // [slot] True if the slot's latest request had a salt, or was private.
};

} // namespace ggml_paged::hooks

// NOLINTBEGIN(misc-definitions-in-headers): one file includes this header
void ggml_paged::redirect_drafter(common_speculative & drafter, SlotDrafts & drafts) {
    auto & stock = drafter.impls.at(0);
    stock = std::make_unique<hooks::PlannedDrafts>(dynamic_cast<hooks::PlannedDrafts::Base &>(*stock), drafts);
}

std::unique_ptr<ggml_paged::Drafters> ggml_paged::drafters_of(common_speculative & drafters) {
    return std::make_unique<hooks::ServerDrafters>(drafters);
}
// NOLINTEND(misc-definitions-in-headers)
