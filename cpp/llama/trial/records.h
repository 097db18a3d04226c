// Remembers the verdicts of trials, in a file for each GPU, driver, version and shape of attention.
#pragma once

#include "cpp/llama/trial/trial.h"

namespace ggml_paged {

// Returns the verdict that is on record, or else runs the trial, logs its verdict and records it. Throws Error with
// GGML_PAGED_UNSUPPORTED, and the reason, if our kernel may run no kind of batch.
Verdict verdict_for(ggml_backend_dev_t gpu, const TrialShape & shape);

} // namespace ggml_paged
