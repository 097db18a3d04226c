// Keeps a drafter's n-gram tables apart: each salt and each private request has its own.
#pragma once

#include "cpp/server/tasks.h"

#include <algorithm>
#include <list>
#include <memory>

namespace ggml_paged {

// `Table` is llama.cpp's common_ngram_mod.
template <typename Table>
class SaltedTables {
public:
    // `first` becomes the table for requests without a salt. Every other table gets the same size.
    SaltedTables(size_t slots, Table first)
        : order_(static_cast<uint16_t>(first.get_n())), entries_(first.size()), owners_(slots), tables_(slots) {
        salted_.emplace_back("", std::make_shared<Table>(std::move(first)));
    }

    void set_owner(int32_t slot, const Scope & scope) {
        owners_[slot] = scope;
        tables_[slot] = nullptr;
    }

    // Gives the slot the table of its salt or private request. The slot gets none if max_tables tables are in use.
    void open(int32_t slot) { tables_[slot] = table_for(owners_[slot]); }

    // Runs `body` with the slot's table swapped into `drafters_table`. Does nothing if the slot has no table.
    template <typename Body>
    void lend(int32_t slot, Table & drafters_table, const Body & body) {
        if (Table * table = tables_[slot].get()) {
            std::swap(drafters_table, *table);
            const auto swap_back = [&](Table * own) { std::swap(drafters_table, *own); };
            const std::unique_ptr<Table, decltype(swap_back)> guard(table, swap_back);
            body();
        }
    }

    void erase(const std::string & salt) {
        for (const auto & [its_salt, table] : salted_) {
            if (its_salt == salt) {
                table->reset();
            }
        }
    }

private:
    using Shared = std::shared_ptr<Table>;

    // The number of tables is limited because each takes 16 MiB.
    static constexpr size_t max_tables = 16;

    Shared table_for(const Scope & scope) {
        const auto is_its = [&](const auto & entry) { return scope.shares && entry.first == scope.salt; };
        if (const auto own = std::find_if(salted_.begin(), salted_.end(), is_its); own != salted_.end()) {
            salted_.splice(salted_.end(), salted_, own);
            return own->second;
        }
        const auto is_private = [](const Shared & table) { return table.use_count() == 1; };
        if (salted_.size() + std::count_if(tables_.begin(), tables_.end(), is_private) >= max_tables) {
            const auto is_idle = [](const auto & entry) { return entry.second.use_count() == 1; };
            const auto oldest = std::find_if(salted_.begin(), salted_.end(), is_idle);
            if (oldest == salted_.end()) {
                return nullptr;
            }
            salted_.erase(oldest);
        }
        Shared table = std::make_shared<Table>(order_, entries_);
        if (scope.shares) {
            salted_.emplace_back(scope.salt, table);
        }
        return table;
    }

    uint16_t order_;
    size_t entries_;
    std::list<std::pair<std::string, Shared>> salted_; // The least recently used table comes first.
    std::vector<Scope> owners_;                        // [slot]
    std::vector<Shared> tables_;                       // [slot]
};

} // namespace ggml_paged
