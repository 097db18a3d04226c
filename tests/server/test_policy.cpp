// The server's policy on fake slots. The pool holds 256 tokens, in blocks of 16.
#include "cpp/server/memory/own_prefix.h"
#include "tests/c/harness.h"
#include "tests/server/fake_server.h"

#include <numeric>
#include <random>

using namespace ggml_paged;

namespace {

using Ids = std::vector<int>;

// test_policy.py runs every test with an index of blocks, and with one of whole sequences.
ServerSetup setup() {
    ServerSetup setup;
    setup.slot_similarity = 0.1F;
    setup.reports_metrics = true;
    setup.options.target_tbt_ms = 0;
    setup.cache_ram_mib = 64;
    setup.why_opaque = getenv("WHY_OPAQUE");
    return setup;
}

// The prompt is `length` consecutive tokens.
Job job(int32_t first, int32_t length, int32_t max_tokens = 1, const std::string & salt = "") {
    Job job;
    job.prompt.resize(length);
    std::iota(job.prompt.begin(), job.prompt.end(), first);
    job.max_tokens = max_tokens;
    job.options.salt = salt;
    return job;
}

PendingTask task(PendingTask::Kind kind, int32_t slot = 0) {
    PendingTask task;
    task.kind = kind;
    task.slot = slot;
    return task;
}

// The last logits depend on the KV of every token before, so they show whether any was lost or misplaced.
void check_against_stock(const Job & job) {
    CHECK(job.is_done());
    std::vector<int32_t> ids = job.prompt;
    ids.insert(ids.end(), job.answer.begin(), job.answer.end() - 1);
    std::vector<Token> tokens(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) {
        tokens[i] = {ids[i], static_cast<llama_pos>(i), {0}};
    }
    const std::vector<float> logits = Context(false).decode(tokens);
    CHECK(largest_difference(job.last_logits, {logits.end() - vocabulary_size(), logits.end()}) < 0.05F);
}

TEST(tasks_start_by_priority_and_then_by_arrival) {
    FakeServer server(1, setup());
    for (const int32_t priority : {0, -1, 5, 0}) {
        Job next = job(1, 4);
        next.options.priority = priority;
        server.submit(next);
    }
    server.run_until_idle();
    CHECK(server.ran == Ids({2, 0, 3, 1}));
}

TEST(a_full_queue_refuses_a_new_request_but_not_the_rest_of_an_accepted_one) {
    ServerSetup small = setup();
    small.options.queue = 1;
    FakeServer server(1, small);
    server.submit(job(1, 4)); // This task has a slot waiting for it, and so does not count.
    server.submit(job(2, 4));
    Job second_prompt = job(3, 4);
    second_prompt.is_first_prompt = false;
    server.submit(second_prompt);
    const int refused = server.submit(job(4, 4));
    CHECK(server.jobs[refused].error_status == 503);
    CHECK(server.dispatcher->stats().waiting == 3);
    server.run_until_idle();
    CHECK(server.ran == Ids({0, 1, 2}));
    CHECK(server.dispatcher->stats().refused == 1);
}

TEST(a_cancelled_task_never_starts) {
    FakeServer server(1, setup());
    server.submit(job(1, 4, 5));
    server.step();
    for (const int id : {server.submit(job(2, 4)), server.submit(task(PendingTask::Kind::erase_slot))}) {
        PendingTask cancel = task(PendingTask::Kind::cancel);
        cancel.cancelled_id = id;
        server.submit(cancel);
    }
    server.run_until_idle();
    CHECK(server.ran == Ids({0}));
}

TEST(a_task_that_needs_several_slots_keeps_none_idle_and_is_divided_in_time) {
    FakeServer server(2, setup());
    server.submit(job(1, 4, 100));
    Job several = job(2, 4);
    several.slots_needed = 2;
    server.submit(several);
    server.submit(job(3, 4));
    server.step();
    CHECK(server.ran == Ids({0, 2}));
    for (int step = 0; step < 40; ++step) {
        server.step();
    }
    CHECK(server.ran == Ids({0, 2, 1, 3}) && server.jobs[3].is_done() && !server.jobs[0].is_done());
}

TEST(a_request_counts_once_in_the_queue_however_many_prompts_it_has) {
    ServerSetup small = setup();
    small.options.queue = 2;
    FakeServer server(1, small);
    Job prompt = job(1, 4);
    for (int i = 0; i < 10; ++i) {
        server.submit(prompt);
        prompt.is_first_prompt = false;
    }
    const int second = server.submit(job(2, 4));
    server.run_until_idle();
    CHECK(server.jobs[second].is_done() && server.dispatcher->stats().refused == 0);
}

TEST(a_prompt_that_waits_for_the_blocks_of_a_stream_shuts_no_short_one_out) {
    FakeServer server(3, setup());
    server.submit(job(1, 100, 100));
    server.step();
    const int long_prompt = server.submit(job(50, 200));
    const int short_prompt = server.submit(job(200, 4));
    for (int step = 0; step < 40; ++step) {
        server.step();
    }
    CHECK(server.jobs[short_prompt].is_done() && server.jobs[long_prompt].answer.empty());
    server.run_until_idle();
    check_against_stock(server.jobs[long_prompt]);
}

TEST(a_task_that_waits_for_its_own_slot_holds_back_no_other) {
    FakeServer server(2, setup());
    Job pinned = job(1, 4, 5);
    pinned.slot = 1;
    server.submit(pinned);
    server.submit(pinned);
    server.submit(job(3, 4));
    server.run_until_idle();
    CHECK(server.ran == Ids({0, 2, 1}));
    CHECK(server.jobs[1].slot == 1);
}

TEST(a_slot_action_runs_as_soon_as_its_slot_is_idle) {
    FakeServer server(1, setup());
    server.submit(job(1, 4, 5));
    server.submit(job(2, 4));
    server.step();
    server.submit(task(PendingTask::Kind::save_slot));
    CHECK(server.ran == Ids({0}));
    server.run_until_idle();
    CHECK(server.ran == Ids({0, 2, 1}));
}

TEST(during_a_batch_only_inference_tasks_are_taken) {
    FakeServer server(1, setup());
    server.submit(job(1, 40));
    server.run_until_idle();
    CHECK(server.dispatcher->intercepts(task(PendingTask::Kind::inference), true));
    CHECK(!server.dispatcher->intercepts(task(PendingTask::Kind::erase_slot), true));
    CHECK(server.context.end_of(0) == 40);
    CHECK(!server.dispatcher->intercepts(task(PendingTask::Kind::erase_slot), false));
    CHECK(server.context.end_of(0) == 0);
}

TEST(a_follow_up_takes_its_slot_again_unless_its_salt_differs) {
    FakeServer server(3, setup());
    for (const Job & next : {job(100, 20, 1, "a"), job(1, 40, 1, "a"), job(1, 45, 1, "a"), job(1, 45, 1, "b")}) {
        server.submit(next);
        server.run_until_idle();
    }
    CHECK(server.jobs[2].slot == 1 && server.jobs[2].cached_tokens == 40);
    CHECK(server.jobs[3].slot == 2 && server.jobs[3].cached_tokens == 0);
    check_against_stock(server.jobs[2]);
}

// Each part of the prompt is a first token and a length. The job asks for --cache-reuse 8.
Job chat(std::initializer_list<std::pair<int32_t, int32_t>> parts, const std::string & salt = "") {
    Job chat = job(0, 0, 1, salt);
    for (const auto & [first, length] : parts) {
        const std::vector<int32_t> part = job(first, length).prompt;
        chat.prompt.insert(chat.prompt.end(), part.begin(), part.end());
    }
    chat.min_shifted_run = 8;
    return chat;
}

// Runs the jobs one after another on three slots, and returns the slot of the last.
int32_t slot_of_last(const std::vector<Job> & jobs) {
    FakeServer server(3, setup());
    for (const Job & next : jobs) {
        server.submit(next);
        server.run_until_idle();
    }
    return server.jobs.rbegin()->second.slot.value_or(-1);
}

TEST(under_cache_reuse_a_chat_that_is_cut_at_the_front_finds_its_slot_unless_its_salt_differs) {
    const Job other = chat({{1, 4}, {200, 40}});
    const Job whole = chat({{1, 4}, {10, 80}});
    Job cut = chat({{1, 4}, {50, 40}, {150, 10}});
    CHECK(slot_of_last({other, whole, cut}) == 1);
    CHECK(slot_of_last({other, whole, chat({{1, 4}, {50, 40}, {150, 10}}, "salt")}) == 2);
    cut.min_shifted_run = 0;
    CHECK(slot_of_last({other, whole, cut}) == 2);
}

TEST(under_cache_reuse_a_small_gain_does_not_cost_another_chat_its_slot) {
    const Job first = chat({{1, 32}, {40, 140}});
    CHECK(slot_of_last({first, chat({{60, 12}, {200, 4}})}) == 1); // It quotes the first.
    CHECK(slot_of_last({first, chat({{1, 32}, {200, 20}})}) == 1); // It has the first's system prompt.
    CHECK(slot_of_last({first, chat({{1, 32}, {40, 140}, {200, 4}})}) == 0);
}

// This is the loop in llama-server's server-context.cpp.
size_t tokens_that_the_server_reuses(const std::vector<int32_t> & held, const std::vector<int32_t> & prompt,
                                     size_t min_run) {
    size_t wanted = 0;
    for (size_t from = 0; from < held.size() && wanted < prompt.size();) {
        size_t run = 0;
        while (from + run < held.size() && wanted + run < prompt.size() && held[from + run] == prompt[wanted + run]) {
            ++run;
        }
        from += run >= min_run ? run : 1;
        wanted += run >= min_run ? run : 0;
    }
    return wanted;
}

TEST(the_search_for_runs_to_shift_agrees_with_the_servers_and_is_linear) {
    std::mt19937 random(1); // NOLINT(cert-msc32-c,cert-msc51-cpp)
    const auto text = [&](size_t most) {
        std::vector<int32_t> tokens(random() % most);
        std::generate(tokens.begin(), tokens.end(), [&] { return random() % 4 == 0 ? 1 : 0; });
        return tokens;
    };
    for (int32_t trial = 0; trial < 20000; ++trial) {
        const std::vector<int32_t> held = text(80);
        const Prefix prompt{text(40), "", {}};
        const int32_t min_run = 1 + trial % 12;
        CHECK(static_cast<size_t>(tokens_after_shifting(held, prompt, 0, min_run)) ==
              tokens_that_the_server_reuses(held, prompt.tokens, min_run));
    }
    // The server's own loop would compare 10^12 tokens here.
    Prefix prompt{std::vector<int32_t>(1 << 20), "", {}};
    prompt.tokens.back() = 1;
    CHECK(tokens_after_shifting(std::vector<int32_t>(2 << 20), prompt, 0, prompt.length()) == 0);
}

TEST(the_index_shares_a_prompt_that_a_busy_slot_holds) {
    FakeServer server(2, setup());
    server.submit(job(1, 32, 20));
    server.step();
    server.submit(job(1, 40, 3));
    server.run_until_idle();
    CHECK(server.jobs[1].slot == 1 && server.jobs[1].cached_tokens == (setup().why_opaque != nullptr ? 0 : 32));
    check_against_stock(server.jobs[1]);
}

TEST(with_a_required_salt_an_unsalted_request_leaves_nothing) {
    ServerSetup strict = setup();
    strict.options.requires_salt = true;
    FakeServer server(1, strict);
    server.submit(job(1, 40));
    server.run_until_idle();
    CHECK(server.dispatcher->stats().free_blocks == 16);
    server.submit(job(1, 40, 1, "a"));
    server.run_until_idle();
    CHECK(server.dispatcher->stats().free_blocks == 13);
}

TEST(a_full_pool_preempts_the_youngest_and_every_request_ends_right) {
    FakeServer server(3, setup());
    for (const int32_t first : {1, 61, 121}) {
        server.submit(job(first, 60, 60));
    }
    for (int step = 0; step < 60; ++step) {
        server.step();
    }
    CHECK(server.jobs[0].is_done() && server.jobs[1].is_done() && !server.jobs[2].is_done());
    server.run_until_idle();
    CHECK(server.dispatcher->stats().preemptions == 1);
    CHECK(server.dispatcher->stats().op_runs > 0);
    for (const auto & [id, each] : server.jobs) {
        check_against_stock(each);
    }
}

TEST(requests_that_cannot_share_a_batch_take_equal_turns) {
    FakeServer server(4, setup());
    for (const int kind : {0, 1, 0, 2}) {
        Job next = job(10 * kind + 1, 4, 40);
        next.kind = kind;
        server.submit(next);
    }
    for (size_t round = 1; round <= 3; ++round) {
        for (int step = 0; step < 3 * 8; ++step) {
            server.step();
        }
        CHECK(server.jobs[1].answer.size() == 8 * round && server.jobs[3].answer.size() == 8 * round);
    }
    server.run_until_idle();
    for (const auto & [id, done] : server.jobs) {
        check_against_stock(done);
    }
}

TEST(a_task_that_cannot_be_launched_fails_alone) {
    FakeServer server(2, setup());
    Job bad = job(2, 4);
    bad.fails_to_launch = true;
    for (const Job & next : {job(1, 4, 3), bad, job(3, 4, 3)}) {
        server.submit(next);
    }
    server.run_until_idle();
    CHECK(server.jobs[1].error_status == 500);
    CHECK(server.jobs[0].is_done() && server.jobs[2].is_done());
}

TEST(shutting_down_answers_every_client) {
    FakeServer server(1, setup());
    const Ids inference = {server.submit(job(1, 4, 50)), server.submit(job(2, 4))};
    server.step();
    const int action = server.submit(task(PendingTask::Kind::save_slot));
    server.dispatcher->shut_down();
    for (const int id : {inference[0], inference[1], action}) {
        CHECK(server.jobs[id].error_status == 503);
    }
}

TEST(counters_outlast_a_sleep) {
    ServerSetup no_queue = setup();
    no_queue.options.queue = 0;
    FakeServer server(1, no_queue);
    for (const int64_t refused : {1, 2}) {
        server.submit(job(1, 4));
        server.submit(job(2, 4));
        server.run_until_idle();
        server.wake(no_queue);
        CHECK(server.dispatcher->stats().refused == refused);
    }
}

TEST(a_busy_server_logs_its_status_and_an_idle_one_does_not) {
    std::vector<std::string> lines;
    ServerSetup logged = setup();
    logged.reports_metrics = false;
    logged.status_seconds = 0;
    logged.log = [&](const std::string & line) {
        if (line.rfind("task ", 0) != 0) { // Those lines tell what one request has reused.
            lines.push_back(line);
        }
    };
    FakeServer server(3, logged);
    for (const int32_t length : {32, 64}) {
        server.submit(job(1, length, 2));
        server.run_until_idle();
        server.step();
    }
    CHECK(lines.size() == 4); // Each request has taken two steps.
    CHECK(lines[3] ==
          "1 running, 0 waiting; pool 25% used, 0% cached; hit rate 33% (32 of 64 new prompt tokens); preemptions 0 "
          "(0 new)");
    for (const int32_t first : {101, 121, 141}) {
        server.submit(job(first, 60, 60));
    }
    server.run_until_idle();
    const auto tells_of_the_first_preemption = [](const std::string & line) {
        return line.find("preemptions 1 (1 new)") != std::string::npos;
    };
    CHECK(std::count_if(lines.begin(), lines.end(), tells_of_the_first_preemption) == 1);
}

TEST(the_status_is_due_every_ten_seconds_despite_short_pauses) {
    StatusLog log(ServerSetup().status_seconds, {});
    Ids due;
    for (int second = 100; second < 200; ++second) {
        const bool is_busy = (second < 135 || second >= 170) && second % 7 != 0;
        if (log.is_due(second, is_busy)) {
            due.push_back(second);
        }
    }
    CHECK(due == Ids({110, 120, 130, 180, 190}));
}

} // namespace
