// Fuzzes the attention plan. A batch that a plan accepts must give the reference kernel's result, and a batch that it
// refuses must leave the result as it was.
#include "calls.h"
#include "ggml_paged/attention.h"

#include <cmath>
#include <memory>

namespace {

using Plan = std::unique_ptr<ggml_paged_plan, void (*)(ggml_paged_plan *)>;

std::vector<float> waves(int32_t count) {
    std::vector<float> values(count);
    for (int32_t i = 0; i < count; ++i) {
        values[i] = std::sin(static_cast<float>(i));
    }
    return values;
}

class PlanCalls {
public:
    explicit PlanCalls(World & world) : world_(world), input_(world.input) {
        while (!plan_) {
            create();
        }
    }

    void run() {
        for (int32_t batches = 0; batches < 12 && !input_.is_exhausted(); ++batches) {
            if (input_.one_in(2)) {
                set_tables();
            } else {
                set_runs();
            }
            const std::vector<float> actual = compute(plan_);
            const std::vector<float> expected = compute(reference_);
            CHECK(std::equal(actual.begin(), actual.end(), expected.begin(),
                             [](float a, float b) { return std::abs(a - b) < 1e-4F; }));
        }
    }

private:
    static constexpr int32_t cells = 96;

    void create() {
        ggml_paged_plan_defaults(&params_, sizeof(params_));
        params_.queries = input_.or_bad(input_.one_of({4, 1, 20}));
        params_.slots = cells;
        params_.kv_heads = input_.or_bad(1 + input_.below(2));
        params_.heads = input_.or_bad(input_.one_of({2, 6}));
        params_.k_dim = input_.or_bad(input_.one_of({16, 5}));
        params_.v_dim = input_.or_bad(input_.one_of({16, 8}));
        params_.window = input_.or_bad(input_.one_of({0, 7}));
        params_.chunk = input_.or_bad(input_.one_of({0, 0, 16}));
        params_.threads = input_.one_of({1, 1, 3, -1, INT32_MAX});
        params_.causal = !input_.one_in(4);
        ggml_paged_plan * made = nullptr;
        if (world_.attempt([&] { return ggml_paged_plan_create(&params_, input_.or_null(&made)); }) == GGML_PAGED_OK) {
            plan_.reset(made);
            params_.kernel = "reference";
            CHECK_OK(ggml_paged_plan_create(&params_, &made));
            reference_.reset(made);
        }
    }

    Tokens numbers(int32_t count, int32_t limit) {
        Tokens values(count);
        for (int32_t & value : values) {
            value = input_.below(limit);
        }
        if (count > 0) {
            int32_t & one = values[input_.below(count)];
            one = input_.or_bad(one);
        }
        return values;
    }

    template <typename Set>
    void set_both(const Set & set) {
        if (world_.attempt([&] { return set(input_.or_null(plan_.get())); }) == GGML_PAGED_OK) {
            CHECK_OK(set(reference_.get()));
        }
    }

    void set_tables() {
        const int32_t count = input_.below(4);
        const Tokens tables = numbers(5 * count, input_.one_of({2, 12}));
        const Tokens kv_lens = numbers(count, 41);
        const Tokens q_lens = numbers(count, input_.one_of({2, 12}));
        const int32_t sequences = input_.or_negative(count);
        const int32_t max_blocks = input_.or_negative(5);
        const int32_t block_size = input_.or_bad(8);
        const int32_t * arrays[] = {input_.or_null(tables.data()), input_.or_null(kv_lens.data()),
                                    input_.or_null(q_lens.data())};
        set_both([&](ggml_paged_plan * plan) {
            return ggml_paged_plan_set_tables(plan, sequences, arrays[0], max_blocks, block_size, arrays[1], arrays[2]);
        });
    }

    void set_runs() {
        Tokens counts;
        std::vector<ggml_paged_run> runs;
        for (int32_t sequences = 1 + input_.below(3); sequences > 0; --sequences) {
            const int32_t count = input_.below(4);
            counts.push_back(input_.or_negative(count));
            for (int32_t i = 0, position = 0; i < count; ++i) {
                const int32_t length = 1 + input_.below(30);
                runs.push_back({input_.or_bad(input_.below(64)), input_.or_bad(length), input_.or_bad(position)});
                position += length - 1 + input_.below(3);
            }
        }
        const auto sequences = static_cast<int32_t>(counts.size());
        const Tokens owners = numbers(input_.below(params_.queries + 2), sequences);
        const Tokens positions = numbers(static_cast<int32_t>(owners.size()), 80);
        const int32_t queries = input_.or_negative(owners.size());
        const ggml_paged_run * listed = input_.or_null(runs.data());
        set_both([&](ggml_paged_plan * plan) {
            return ggml_paged_plan_set_runs(plan, sequences, counts.data(), listed, queries, owners.data(),
                                            positions.data());
        });
    }

    std::vector<float> compute(const Plan & plan) const {
        const std::vector<float> q = waves(params_.queries * params_.heads * params_.k_dim);
        const std::vector<float> k = waves(cells * params_.kv_heads * params_.k_dim);
        const std::vector<float> v = waves(cells * params_.kv_heads * params_.v_dim);
        std::vector<float> result(q.size() / params_.k_dim * params_.v_dim, NAN);
        ggml_paged_arrays arrays;
        ggml_paged_arrays_defaults(&arrays, sizeof(arrays));
        arrays.q = q.data();
        arrays.k = k.data();
        arrays.v = v.data();
        arrays.k_type = arrays.v_type = "f32";
        CHECK_OK(ggml_paged_attention_compute(plan.get(), &arrays, result.data()));
        return result;
    }

    World & world_;
    Input & input_;
    ggml_paged_plan_params params_{};
    Plan plan_{nullptr, ggml_paged_plan_free};
    Plan reference_{nullptr, ggml_paged_plan_free};
};

} // namespace

void call_plan(World & world) {
    PlanCalls(world).run();
}
