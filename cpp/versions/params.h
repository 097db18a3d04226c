// Hides the differences between versions of llama.cpp's common_params.
#pragma once

#include "cpp/versions/choice.h"

#include <string>

namespace ggml_paged::by_version {

// Returns the video frame rate as a part of the store's key, or an empty string for the default rate.
template <typename Params>
auto video_settings(const Params & params, Preferred) -> decltype(params.video_fps, std::string()) {
    return params.video_fps != Params().video_fps ? " video " + std::to_string(params.video_fps) : "";
}

template <typename Params>
std::string video_settings(const Params &, Fallback) {
    return "";
}

// True if drafts are drawn at random, and verified by rejection sampling.
template <typename Params>
auto samples_drafts(const Params & params, Preferred) -> decltype(params.speculative.draft.probabilistic) {
    return params.speculative.draft.probabilistic;
}

template <typename Params>
bool samples_drafts(const Params &, Fallback) {
    return false;
}

} // namespace ggml_paged::by_version
