#include "cpp/schema/document.h"

#include <algorithm>
#include <map>
#include <set>
#include <sstream>
#include <stdexcept>

namespace ggml_paged {
namespace {

// The work is limited because comparing the alternatives of a `oneOf` in pairs takes quadratic time.
constexpr size_t max_steps = 4'000'000;

uint32_t types_named(const Json & name) {
    static const std::map<std::string, uint32_t> types = {
        {"null", json_types::null},     {"boolean", json_types::boolean}, {"integer", json_types::integer},
        {"number", json_types::number}, {"string", json_types::string},   {"array", json_types::array},
        {"object", json_types::object}};
    const auto found = name.is_string() ? types.find(name.get<std::string>()) : types.end();
    return found != types.end() ? found->second : 0;
}

uint32_t type_of_value(const Json & value) {
    return value.is_null()             ? json_types::null
           : value.is_boolean()        ? json_types::boolean
           : value.is_number_integer() ? json_types::integer
           : value.is_number()         ? json_types::fraction
           : value.is_string()         ? json_types::string
           : value.is_array()          ? json_types::array
                                       : json_types::object;
}

// A schema with no `type` gets the first type that its keywords suggest, as in the converter.
uint32_t written_types_of_alternative(const Json & schema) {
    uint32_t types = schema.contains("allOf") ? json_types::object : 0;
    for (const Json * value : listed_values(schema)) {
        types |= type_of_value(*value);
    }
    if (types != 0 || schema.contains("type")) {
        return types != 0 ? types : declared_types(schema);
    }
    const Json * additional = member_of(schema, "additionalProperties");
    if (schema.contains("properties") || (additional != nullptr && *additional != true)) {
        return json_types::object;
    }
    if (schema.contains("items") || schema.contains("prefixItems")) {
        return json_types::array;
    }
    const bool is_text = schema.contains("pattern") || schema.contains("minLength") || schema.contains("maxLength");
    return is_text ? json_types::string : json_types::all;
}

// JSON Schema counts 1.0 as an integer.
bool share_a_type(uint32_t some, uint32_t others) {
    return (some & others) != 0 || ((some & json_types::number) != 0 && (others & json_types::number) != 0);
}

// Arrays and objects count as possibly equal, because equal objects may have their keys in different orders.
bool may_be_equal(const Json & value, const Json & other) {
    if (value.is_array() || value.is_object()) {
        return type_of_value(value) == type_of_value(other);
    }
    return value.is_number() && other.is_number() ? value.get<double>() == other.get<double>() : value == other;
}

std::vector<std::string> required_of(const Json & schema) {
    const Json * required = member_of(schema, "required");
    return required != nullptr ? required->get<std::vector<std::string>>() : std::vector<std::string>();
}

} // namespace

const Json * member_of(const Json & object, const std::string & name) {
    return object.is_object() && object.contains(name) ? &object.at(name) : nullptr;
}

uint32_t declared_types(const Json & schema) {
    const Json * type = member_of(schema, "type");
    if (type == nullptr || !type->is_array()) {
        return type == nullptr ? json_types::all : types_named(*type);
    }
    uint32_t types = 0;
    for (const Json & name : *type) {
        if (types_named(name) == 0) {
            return 0;
        }
        types |= types_named(name);
    }
    return types;
}

std::vector<const Json *> listed_values(const Json & schema) {
    if (const Json * constant = member_of(schema, "const")) {
        return {constant};
    }
    std::vector<const Json *> values;
    if (const Json * listed = member_of(schema, "enum"); listed != nullptr && listed->is_array()) {
        for (const Json & value : *listed) {
            values.push_back(&value);
        }
    }
    return values;
}

// The converter does not decode a JSON pointer's escapes, so a pointer with an escape gives null.
const Json * SchemaDocument::target_of(const Json & reference) const {
    const std::string pointer = reference.is_string() ? reference.get<std::string>() : "";
    if (pointer.rfind("#/", 0) != 0 || pointer.back() == '/' || pointer.find_first_of("~%") != std::string::npos) {
        return nullptr;
    }
    const Json * target = &root_;
    std::istringstream steps(pointer.substr(2));
    for (std::string step; target != nullptr && std::getline(steps, step, '/');) {
        const bool is_index = !step.empty() && step.size() < 9 && step.find_first_not_of("0123456789") == step.npos;
        const size_t index = is_index ? std::stoul(step) : SIZE_MAX;
        target = target->is_array() && index < target->size() ? &target->at(index) : member_of(*target, step);
    }
    return target;
}

uint32_t SchemaDocument::written_types(const Json & schema) {
    uint32_t types = 0;
    for (const Json * alternative : alternatives_of(schema)) {
        types |= written_types_of_alternative(*alternative);
    }
    return types;
}

bool SchemaDocument::may_satisfy(const Json & written, const Json & other, bool compares_properties) {
    const auto may_overlap = [&](const Json & ours, const Json & theirs) {
        const std::vector<const Json *> our_values = listed_values(ours);
        const std::vector<const Json *> their_values = listed_values(theirs);
        count_steps((our_values.size() + 1) * (their_values.size() + 1));
        const uint32_t our_types = written_types_of_alternative(ours);
        if (!share_a_type(our_types,
                          their_values.empty() ? declared_types(theirs) : written_types_of_alternative(theirs))) {
            return false;
        }
        if (our_values.empty()) {
            return our_types != json_types::object || !compares_properties || properties_may_satisfy(ours, theirs);
        }
        const auto is_equal = [](const Json * value, const Json * their) { return may_be_equal(*value, *their); };
        return their_values.empty() || std::find_first_of(our_values.begin(), our_values.end(), their_values.begin(),
                                                          their_values.end(), is_equal) != our_values.end();
    };
    const std::vector<const Json *> others = alternatives_of(other);
    for (const Json * ours : alternatives_of(written)) {
        if (std::any_of(others.begin(), others.end(), [&](const Json * their) { return may_overlap(*ours, *their); })) {
            return true;
        }
    }
    return false;
}

// The grammar writes every property that `written` requires, and none that `written` does not list.
bool SchemaDocument::properties_may_satisfy(const Json & written, const Json & other) {
    const Json * ours = member_of(written, "properties");
    const Json * theirs = member_of(other, "properties");
    if (ours == nullptr || theirs == nullptr) {
        return true;
    }
    count_steps(ours->size() * theirs->size() / 16);
    for (const std::string & name : required_of(other)) {
        if (!ours->contains(name)) {
            return false;
        }
    }
    const Json * additional = member_of(other, "additionalProperties");
    for (const std::string & name : required_of(written)) {
        const Json * our_property = member_of(*ours, name);
        const Json * their_property = member_of(*theirs, name);
        if (their_property == nullptr
                ? additional != nullptr && *additional == false
                : our_property != nullptr && !may_satisfy(*our_property, *their_property, false)) {
            return false;
        }
    }
    return true;
}

// Follows `$ref`, `anyOf`, `oneOf`, and an `allOf` of one schema, to the schemas that describe values themselves.
std::vector<const Json *> SchemaDocument::alternatives_of(const Json & schema) {
    std::vector<const Json *> found;
    std::set<const Json *> seen;
    for (std::vector<const Json *> unread = {&schema}; !unread.empty();) {
        count_steps(1);
        const Json * next = unread.back();
        unread.pop_back();
        if (next == nullptr || !seen.insert(next).second) {
            continue;
        }
        const Json * all = member_of(*next, "allOf");
        const Json * any = member_of(*next, next->contains("oneOf") ? "oneOf" : "anyOf");
        if (const Json * reference = member_of(*next, "$ref")) {
            unread.push_back(target_of(*reference));
        } else if (any != nullptr || (all != nullptr && all->size() == 1)) {
            for (const Json & alternative : any != nullptr ? *any : *all) {
                unread.push_back(&alternative);
            }
        } else {
            found.push_back(next);
        }
    }
    return found;
}

void SchemaDocument::count_steps(size_t steps) {
    steps_ += steps;
    if (steps_ > max_steps) {
        throw std::invalid_argument("it has too many alternatives to compare: write anyOf in place of oneOf");
    }
}

} // namespace ggml_paged
