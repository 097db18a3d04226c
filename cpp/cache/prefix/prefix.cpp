#include "cpp/cache/prefix/prefix.h"

#include "cpp/common/arguments.h"

namespace ggml_paged {
namespace {

constexpr int64_t max_scope_bytes = 1 << 16;

bool comes_before(const ggml_paged_input & input, int64_t position) {
    return input.position < position;
}

bool same(const ggml_paged_input & a, const ggml_paged_input & b) {
    return a.position == b.position && std::memcmp(a.digest, b.digest, sizeof(a.digest)) == 0;
}

void add_field(std::string & key, const void * data, size_t bytes) {
    const auto size = static_cast<uint32_t>(bytes);
    key.append(reinterpret_cast<const char *>(&size), sizeof(size));
    key.append(bytes > 0 ? static_cast<const char *>(data) : "", bytes);
}

// Takes a field off the start of the key, and stores it in `elements`. The field is cut short if the key is.
template <typename Elements>
void take_field(std::string_view & key, Elements & elements) {
    uint32_t size = 0;
    key.remove_prefix(key.copy(reinterpret_cast<char *>(&size), sizeof(size)));
    const std::string_view field = key.substr(0, size);
    key.remove_prefix(field.size());
    elements.resize(field.size() / sizeof(elements[0]));
    field.copy(reinterpret_cast<char *>(elements.data()), elements.size() * sizeof(elements[0]));
}

} // namespace

Prefix Prefix::from(const ggml_paged_prefix & given) {
    require_array(given.tokens, given.length, "tokens");
    require_within_limit(given.length, max_length, "the number of tokens");
    require_range(static_cast<int64_t>(given.scope_bytes), 0, max_scope_bytes, "the length of the scope");
    require_array(given.scope, static_cast<int64_t>(given.scope_bytes), "scope");
    require_array(given.inputs, given.input_count, "inputs");
    require_range(given.input_count, 0, given.length, "input_count");
    for (int32_t i = 0; i < given.input_count; ++i) {
        require_range(given.inputs[i].position, i > 0 ? given.inputs[i - 1].position + 1 : 0, given.length - 1,
                      "an input's position");
    }
    return {{given.tokens, given.tokens + given.length},
            {given.scope, given.scope + given.scope_bytes},
            {given.inputs, given.inputs + given.input_count}};
}

std::optional<Prefix> Prefix::of_first_key(std::string_view key) {
    std::string_view rest = key;
    Prefix prefix;
    take_field(rest, prefix.scope);
    take_field(rest, prefix.tokens);
    take_field(rest, prefix.inputs);
    return prefix.key_of(0, prefix.length()) == key ? std::optional(prefix) : std::nullopt;
}

std::string Prefix::key_of(int32_t begin, int32_t end) const {
    const auto first = std::lower_bound(inputs.begin(), inputs.end(), begin, comes_before);
    const auto last = std::lower_bound(first, inputs.end(), end, comes_before);
    std::string key;
    key.reserve(sizeof(int32_t) * (3 + end - begin)); // The tree keeps a key, with any room that it has to spare.
    add_field(key, scope.data(), begin == 0 ? scope.size() : 0);
    add_field(key, tokens.data() + begin, sizeof(int32_t) * (end - begin));
    add_field(key, inputs.data() + (first - inputs.begin()), sizeof(ggml_paged_input) * (last - first));
    return key;
}

int32_t Prefix::whole_inputs_within(int32_t length) const {
    const auto end = std::upper_bound(input_ends.begin(), input_ends.end(), length);
    return end != input_ends.end() ? std::min(length, inputs[end - input_ends.begin()].position) : length;
}

int32_t Prefix::input_tokens_at(int32_t position) const {
    int32_t end = position;
    for (size_t i = 0; i < input_ends.size(); ++i) {
        end = inputs[i].position == end ? input_ends[i] : end;
    }
    return end - position;
}

int32_t Prefix::next_input(int32_t position) const {
    const auto next = std::lower_bound(inputs.begin(), inputs.end(), position, comes_before);
    return input_ends.empty() || next == inputs.end() ? length() : next->position;
}

int32_t Prefix::position_after(int32_t length) const {
    const auto before = std::upper_bound(input_ends.begin(), input_ends.end(), length) - input_ends.begin();
    return before > 0 ? positions_after_inputs[before - 1] + length - input_ends[before - 1] : length;
}

int32_t Prefix::common_length(const Prefix & other) const {
    if (scope != other.scope) {
        return 0;
    }
    auto length = static_cast<int32_t>(
        std::mismatch(tokens.begin(), tokens.end(), other.tokens.begin(), other.tokens.end()).first - tokens.begin());
    const auto [mine, theirs] =
        std::mismatch(inputs.begin(), inputs.end(), other.inputs.begin(), other.inputs.end(), same);
    length = mine != inputs.end() ? std::min(length, mine->position) : length;
    return theirs != other.inputs.end() ? std::min(length, theirs->position) : length;
}

} // namespace ggml_paged
