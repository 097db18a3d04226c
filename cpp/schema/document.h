// Works out which values llama.cpp's grammar allows for a part of a JSON schema, and whether another part accepts any.
#pragma once

#include "cpp/versions/json.h"

#include <cstdint>
#include <string>
#include <vector>

namespace ggml_paged {

using by_version::Json;

// A set of JSON types is a mask of these bits.
namespace json_types {
constexpr uint32_t null = 1, boolean = 2, integer = 4, fraction = 8, string = 16, array = 32, object = 64;
constexpr uint32_t number = integer | fraction;
constexpr uint32_t all = 127;
} // namespace json_types

// Returns the value of a keyword or a property, or null if `object` has none or is no object.
const Json * member_of(const Json & object, const std::string & name);

// Returns the types that the schema's `type` names: all if it has no `type`, and none if a name is unknown.
uint32_t declared_types(const Json & schema);

// Returns the values of the schema's `const` or else its `enum`, or none if it has neither.
std::vector<const Json *> listed_values(const Json & schema);

class SchemaDocument {
public:
    explicit SchemaDocument(const Json & root) : root_(root) {}

    // Returns what the value of a `$ref` points to, or null.
    const Json * target_of(const Json & reference) const;

    // Returns the types of the values that the grammar writes for `schema`.
    uint32_t written_types(const Json & schema);

    // Returns false only if no value that the grammar allows for `written` satisfies `other`.
    bool may_satisfy(const Json & written, const Json & other, bool compares_properties = true);

private:
    std::vector<const Json *> alternatives_of(const Json & schema);
    bool properties_may_satisfy(const Json & written, const Json & other);
    void count_steps(size_t steps);

    const Json & root_;
    size_t steps_ = 0;
};

} // namespace ggml_paged
