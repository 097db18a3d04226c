// The server's policy on fake slots. The pool holds 256 tokens, in blocks of 16.
#include "tests/c/harness.h"
#include "tests/server/fake_server.h"

#include <numeric>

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

} // namespace
