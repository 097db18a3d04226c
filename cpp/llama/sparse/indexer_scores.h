// ggml's CPU back end scores every cell up to the last in use for each token, and masks the scores afterwards. In a
// pool, most of those cells may be cached or belong to other sequences.
#pragma once

struct ggml_cgraph;

namespace ggml_paged {

// Makes the CPU score only the keys that a token's mask leaves. ggml still computes those, so no bit changes.
void skip_masked_keys(ggml_cgraph & graph);

} // namespace ggml_paged
