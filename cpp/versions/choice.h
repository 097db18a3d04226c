// The headers of this folder hold all that differs between versions of llama.cpp. Each difference is a set of
// overloads, of which the compiler takes the one that fits the tree.
#pragma once

namespace ggml_paged::by_version {

// Where two overloads can fit one tree, the caller passes `best`, and the overload that takes Preferred wins.
struct Fallback {};
struct Preferred : Fallback {};
constexpr Preferred best;

} // namespace ggml_paged::by_version
