// Lets the planner choose how many tokens llama-server's draft model or MTP drafts in each step.
#pragma once

#include "cpp/scheduler/planner.h"
#include "cpp/server/setup.h"

namespace ggml_paged {

class ModelDrafts {
public:
    // Returns null if there is no such drafter, or if its drafts keep the lengths that the server's flags give.
    static std::unique_ptr<ModelDrafts> create(const ServerSetup & setup, Planner & planner);

    ModelDrafts(Drafters & drafters, const Planner & planner)
        : drafters_(drafters), planner_(planner), mtp_limit_(drafters.exchange_mtp_limit(0)) {}

    // Call it when a step has been planned.
    void before_step();

private:
    Drafters & drafters_;
    const Planner & planner_;
    int32_t mtp_limit_; // The flags and the model's heads allow MTP this many drafts.
};

} // namespace ggml_paged
