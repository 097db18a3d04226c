#include "cpp/schema/check.h"

#include "cpp/schema/document.h"
#include "cpp/schema/formats.h"
#include "cpp/schema/pattern.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>

namespace ggml_paged {
namespace {

constexpr int32_t max_schema_depth = 128;

// Lengths stay below max_repetitions, as the rules around an array's items count too and older trees allow one fewer.
constexpr int32_t max_count = max_repetitions - 10;

// Maps each subschema that must change to the new values of its keywords. A null value removes its keyword.
using Edits = std::map<const Json *, std::map<std::string, Json>>;

Json edited(const Json & original, const Edits & edits) {
    if (original.is_array()) {
        Json copy = Json::array();
        for (const Json & item : original) {
            copy.push_back(edited(item, edits));
        }
        return copy;
    }
    if (!original.is_object()) {
        return original;
    }
    Json copy = Json::object();
    for (const auto & item : original.items()) {
        copy[item.key()] = edited(item.value(), edits);
    }
    if (const auto found = edits.find(&original); found != edits.end()) {
        for (const auto & [keyword, value] : found->second) {
            if (value.is_null()) {
                copy.erase(keyword);
            } else {
                copy[keyword] = value;
            }
        }
    }
    return copy;
}

// Returns null unless the schema has a `format` that validators check.
const StringFormat * format_of(const Json & schema) {
    const Json * format = member_of(schema, "format");
    return format != nullptr && format->is_string() ? string_format_named(format->get<std::string>()) : nullptr;
}

// These keywords describe a value and do not constrain it. So does every keyword that starts with "x-".
bool is_annotation(const std::string & keyword) {
    static const std::set<std::string> annotations = {
        "$comment",         "$defs",       "$schema",    "contentEncoding", "contentMediaType",
        "default",          "definitions", "deprecated", "description",     "discriminator",
        "example",          "examples",    "format",     "nullable",        "readOnly",
        "propertyOrdering", "title",       "writeOnly"};
    return annotations.count(keyword) > 0 || keyword.rfind("x-", 0) == 0;
}

// Returns the types of the values that the keyword constrains.
uint32_t constrained_types(const std::string & keyword) {
    static const std::map<uint32_t, std::set<std::string>> keywords = {
        {json_types::number, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}},
        {json_types::string, {"minLength", "maxLength", "pattern"}},
        {json_types::array, {"items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"}},
        {json_types::object, {"properties", "required", "additionalProperties", "propertyNames"}}};
    for (const auto & [types, names] : keywords) {
        if (names.count(keyword) > 0) {
            return types;
        }
    }
    return json_types::all;
}

// Returns a rule's name as the converter spells it: each run of characters outside [A-Za-z0-9-] becomes one hyphen.
std::string rule_name_of(const std::string & words) {
    std::string name;
    bool is_in_run = false;
    for (const char c : words) {
        const bool is_kept = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '-';
        name.append(is_kept || !is_in_run ? 1 : 0, is_kept ? c : '-');
        is_in_run = !is_kept;
    }
    return name;
}

// Holds one part of a schema, and the keywords in it that have not been checked yet.
class Subschema {
public:
    Subschema(const Json & json, std::string place, std::string rule, Edits & edits, int32_t depth = 0)
        : json(json), place(std::move(place)), rule(std::move(rule)), edits_(edits), depth_(depth) {
        if (!json.is_object() || depth > max_schema_depth) {
            throw std::invalid_argument("the schema at " + this->place +
                                        (json.is_object() ? " is nested too deeply" : " must be an object"));
        }
        for (const auto & item : json.items()) {
            if (!is_annotation(item.key())) {
                unchecked.insert(item.key());
            }
        }
    }

    Subschema child(const Json & schema, const std::string & steps, const std::string & name) const {
        return {schema, place + "/" + steps, rule + (rule.empty() || name.empty() ? "" : "-") + name, edits_,
                depth_ + 1};
    }

    // Returns the keyword's value, or null, and counts the keyword as checked.
    const Json * take(const std::string & keyword) {
        unchecked.erase(keyword);
        return member_of(json, keyword);
    }

    // Changes a keyword in the schema that the converter will get. The checks still read the schema as it was given.
    void rewrite(const std::string & keyword, Json value) const { edits_[&json][keyword] = std::move(value); }

    void require(bool holds, const std::string & keyword, const std::string & otherwise) const {
        if (!holds) {
            throw std::invalid_argument("\"" + keyword + "\" at " + place + " cannot be enforced: " + otherwise);
        }
    }

    const Json & json;
    std::string place; // The place is a JSON pointer, such as #/properties/age.
    std::string rule;  // The converter names this subschema's grammar rule rule_name_of(rule).
    std::set<std::string> unchecked;

private:
    Edits & edits_;
    int32_t depth_;
};

// Checks and returns a pair of limits such as minItems and maxItems, and rewrites a maximum above max_count to that. A
// missing maximum is returned as infinity.
std::pair<double, double> take_counts(Subschema & schema, const std::string & noun) {
    const auto count = [&](const std::string & keyword, double otherwise) {
        const Json * value = schema.take(keyword);
        schema.require(value == nullptr || (value->is_number_integer() && value->get<double>() >= 0), keyword,
                       "it must be a whole number, from 0 up");
        return value != nullptr ? value->get<double>() : otherwise;
    };
    const std::pair counts = {count("min" + noun, 0), count("max" + noun, INFINITY)};
    schema.require(counts.first <= counts.second, "min" + noun, "it is above \"max" + noun + "\"");
    schema.require(counts.first <= max_count, "min" + noun,
                   "a grammar counts up to " + std::to_string(max_count) + ": lower it");
    if (counts.second > max_count && !std::isinf(counts.second)) {
        schema.rewrite("max" + noun, max_count);
    }
    return counts;
}

// Checks a bound, and returns the outermost integer that it allows. `inwards` is 1 for a minimum and -1 for a maximum.
std::optional<int64_t> take_bound(Subschema & schema, const char * inclusive, const char * exclusive, int inwards) {
    const bool is_exclusive = !schema.json.contains(inclusive);
    const char * keyword = is_exclusive ? exclusive : inclusive;
    schema.require(is_exclusive || !schema.json.contains(exclusive), exclusive,
                   std::string("it is ignored beside \"") + inclusive + "\": keep one of them");
    const Json * bound = schema.take(keyword);
    if (bound == nullptr || (!is_exclusive && bound->dump() == std::to_string(inwards > 0 ? INT64_MIN : INT64_MAX))) {
        return std::nullopt; // The converter takes int64_t's limits as no bound, and its integers never reach them.
    }
    schema.require(bound->is_number() && std::abs(bound->get<double>()) <= 1e18, keyword,
                   "it must be a number from -1e18 to 1e18");
    if (bound->is_number_integer()) {
        return bound->get<int64_t>() + (is_exclusive ? inwards : 0);
    }
    const double lower = bound->get<double>() * inwards;
    return (static_cast<int64_t>(is_exclusive ? std::floor(lower) : std::ceil(lower)) + (is_exclusive ? 1 : 0)) *
           inwards;
}

// Given only one bound, the converter allows 190 for a minimum of 1900, and -01 for a maximum of -1. It is right with
// two bounds, so such a schema gets a second bound that is very far away.
void check_integer(Subschema & schema) {
    const std::optional<int64_t> lowest = take_bound(schema, "minimum", "exclusiveMinimum", 1);
    const std::optional<int64_t> highest = take_bound(schema, "maximum", "exclusiveMaximum", -1);
    const char * lower = schema.json.contains("minimum") ? "minimum" : "exclusiveMinimum";
    constexpr int64_t distant = 1'000'000'000'000'000'001; // No bound that take_bound returns lies beyond this.
    if (lowest && highest) {
        schema.require(*lowest <= *highest, lower, "no integer lies between the bounds");
    } else if (lowest) {
        const std::string digits = std::to_string(*lowest);
        if (*lowest >= 0 && digits.find('0') < digits.size() - 1) {
            schema.rewrite("maximum", distant);
        }
    } else if (highest && *highest < 0) {
        schema.rewrite("minimum", -distant);
    }
}

// The converter ignores the bounds of a number, so a narrow range becomes an enum in steps of 0.01. A wide range is
// refused: it would need an enum too long to sample from, or steps so coarse that they would falsify the answer.
void check_number(Subschema & schema, uint32_t types) {
    const char * first = nullptr;
    const auto take = [&](const char * keyword, double otherwise) {
        const Json * bound = schema.take(keyword);
        schema.require(bound == nullptr || bound->is_number(), keyword, "it must be a number");
        first = first == nullptr && bound != nullptr ? keyword : first;
        return bound != nullptr ? bound->get<double>() : otherwise;
    };
    const double from = take("minimum", -HUGE_VAL);
    const double above = take("exclusiveMinimum", -HUGE_VAL);
    const double to = take("maximum", HUGE_VAL);
    const double below = take("exclusiveMaximum", HUGE_VAL);
    if (first == nullptr) {
        return;
    }
    const double lowest = std::max(from, above);
    const double highest = std::min(to, below);
    const bool is_narrow = highest - lowest > 0.099 && highest - lowest < 10.001 && std::abs(lowest) <= 1e9;
    schema.require(
        is_narrow, first,
        "a number needs two bounds from 0.1 to 10 apart: use \"type\": \"integer\" or an \"enum\", or remove it");
    schema.require((types & ~(json_types::number | json_types::null)) == 0, first,
                   "give the number an alternative of its own in \"anyOf\"");
    Json values = Json::array();
    for (int64_t hundredths = std::llround(lowest * 100); hundredths <= std::llround(highest * 100); ++hundredths) {
        const double value = static_cast<double>(hundredths) / 100;
        if (value >= from && value > above && value <= to && value < below) {
            values.push_back(Json(value));
            if (hundredths % 100 == 0) {
                values.push_back(Json(hundredths / 100));
            }
        }
    }
    if ((types & json_types::null) != 0) {
        values.push_back(Json());
    }
    schema.rewrite("enum", values);
}

void check_string(Subschema & schema) {
    const Json * pattern = schema.take("pattern");
    const bool has_pattern = pattern != nullptr && pattern->dump() != R"("")";
    const auto [fewest, most] = take_counts(schema, "Length");
    if (const StringFormat * format = format_of(schema.json)) {
        schema.require(!format->pattern.empty(), "format",
                       "there is no grammar for it: write a \"pattern\" in its place");
        schema.require(!has_pattern, "format", "it is ignored beside \"pattern\": keep one of them");
        schema.require(fewest <= format->shortest && most >= format->longest,
                       fewest > format->shortest ? "minLength" : "maxLength",
                       "this \"format\" takes " + std::to_string(format->shortest) + " to " +
                           std::to_string(format->longest) + " characters: allow them all");
        schema.rewrite("pattern", enforceable_pattern("^" + format->pattern + "$"));
    } else if (has_pattern) {
        schema.require(pattern->is_string(), "pattern", "it is no text");
        try {
            schema.rewrite("pattern", enforceable_pattern(pattern->get<std::string>()));
        } catch (const PatternFault & fault) {
            schema.require(false, "pattern", fault.what());
        }
        schema.require(fewest == 0 && std::isinf(most), fewest > 0 ? "minLength" : "maxLength",
                       "it is ignored beside \"pattern\": put the count in the pattern");
    }
}

// The converter reads the first of these keywords that a schema has, and ignores the schema's other keywords.
constexpr std::array overriding_keywords = {"$ref", "oneOf", "anyOf", "const", "enum", "allOf"};

bool is_overriding(const std::string & keyword) {
    return std::count(overriding_keywords.begin(), overriding_keywords.end(), keyword) > 0;
}

const char * overriding_keyword(const Json & schema) {
    for (const char * keyword : overriding_keywords) {
        if (schema.contains(keyword)) {
            return keyword;
        }
    }
    return nullptr;
}

// Returns the error message's advice for a keyword that cannot be enforced.
std::string way_out(const Json & schema, const std::string & keyword) {
    const uint32_t constrained = constrained_types(keyword);
    const char * overriding = overriding_keyword(schema);
    const bool is_never_enforced = keyword == "multipleOf" || keyword == "uniqueItems" || keyword == "propertyNames" ||
                                   (constrained == json_types::all && !is_overriding(keyword));
    if (is_never_enforced) {
        return "llama.cpp has no grammar for it: remove it";
    }
    if (overriding != nullptr) {
        return std::string("it is ignored beside \"") + overriding + "\": merge the two, or remove it";
    }
    return "add the \"type\" that it applies to";
}

class SchemaChecker {
public:
    explicit SchemaChecker(const Json & root) : root_(root), document_(root) {}

    Json run() {
        Subschema root(root_, "#", "", edits_);
        root.take("$id"); // Only the root may have an $id: elsewhere it would change what references mean.
        check(root);
        for (; !unchecked_targets_.empty(); unchecked_targets_.pop_front()) {
            check(unchecked_targets_.front());
        }
        check_rule_names();
        return edited(root_, edits_);
    }

private:
    void check(Subschema schema) {
        places_of_rule_[rule_name_of(schema.rule)].insert(schema.place);
        schema.take("type");
        schema.require(declared_types(schema.json) != 0, "type", "it must name JSON's types, such as \"string\"");
        const char * overriding = overriding_keyword(schema.json);
        const uint32_t types = document_.written_types(schema.json);
        if (overriding != nullptr) {
            check_overriding(schema, overriding);
            schema.require((types & ~declared_types(schema.json)) == 0, "type",
                           std::string("\"") + overriding + "\" allows other types: make them agree");
            schema.require(format_of(schema.json) == nullptr || (types & json_types::string) == 0, "format",
                           std::string("it is ignored beside \"") + overriding + "\": move it inside, or remove it");
        } else if (types != json_types::all || schema.json.contains("type")) {
            check_types(schema, types);
        } else {
            schema.take("additionalProperties"); // The keyword is absent or true here, so it constrains nothing.
            if (format_of(schema.json) != nullptr) {
                check_string(schema);
            }
        }
        for (const std::string & keyword : schema.unchecked) {
            const bool is_moot =
                constrained_types(keyword) != json_types::all && (constrained_types(keyword) & types) == 0;
            schema.require(is_moot, keyword, way_out(schema.json, keyword));
        }
    }

    void check_types(Subschema & schema, uint32_t types) {
        if ((types & json_types::number) == json_types::integer) {
            check_integer(schema);
        } else if ((types & json_types::number) != 0) {
            check_number(schema, types);
        }
        if ((types & json_types::string) != 0) {
            check_string(schema);
        }
        if ((types & json_types::array) != 0) {
            check_array(schema);
        }
        if ((types & json_types::object) != 0) {
            check_object(schema);
        }
    }

    void check_array(Subschema & schema) {
        const std::string keyword = schema.json.contains("items") ? "items" : "prefixItems";
        schema.require(keyword != "items" || !schema.json.contains("prefixItems"), "prefixItems",
                       "it is ignored beside \"items\": remove \"items\"");
        const Json * items = schema.take(keyword);
        const auto [fewest, most] = take_counts(schema, "Items");
        if (items != nullptr && items->is_array()) {
            const auto length = static_cast<double>(items->size());
            schema.require(fewest <= length && length <= most, fewest > length ? "minItems" : "maxItems",
                           "a tuple has one item for each schema in \"" + keyword + "\"");
            for (size_t i = 0; i < items->size(); ++i) {
                check(schema.child(items->at(i), keyword + "/" + std::to_string(i), "tuple-" + std::to_string(i)));
            }
        } else if (items != nullptr) {
            schema.require(keyword == "items", keyword, "it must be a list of schemas");
            check(schema.child(*items, keyword, "item"));
        }
        schema.take("additionalItems"); // The keyword applies only past a tuple's end, where the grammar ends too.
        if (const Json * unique = member_of(schema.json, "uniqueItems"); unique != nullptr && *unique == false) {
            schema.take("uniqueItems");
        }
    }

    void check_object(Subschema & schema) {
        std::set<std::string> names;
        if (const Json * properties = schema.take("properties")) {
            schema.require(properties->is_object(), "properties", "it must be an object");
            for (const auto & item : properties->items()) {
                names.insert(item.key());
                check_property(schema, item.key(), item.value());
            }
        }
        if (const Json * required = schema.take("required")) {
            schema.require(required->is_array(), "required", "it must be a list of names");
            for (const Json & name : *required) {
                schema.require(name.is_string() && names.count(name.get<std::string>()) > 0, "required",
                               "add " + name.dump() + " to \"properties\"");
            }
        }
        if (const Json * additional = schema.take("additionalProperties");
            additional != nullptr && *additional != false) {
            // The converter's rule for unlisted property names allows broken escapes, and escaped spellings of the
            // listed names. Without the keyword, the grammar allows only the listed names.
            if (!names.empty()) {
                schema.rewrite("additionalProperties", Json());
            } else if (*additional != true) {
                check(schema.child(*additional, "additionalProperties", "additional-value"));
            }
        }
        const Json * keys = member_of(schema.json, "propertyNames");
        if (keys != nullptr && keys->dump() == R"({"type":"string"})") {
            schema.take("propertyNames");
        }
    }

    // The grammar rule for a property of the root is named after the property, and must not replace a built-in rule.
    void check_property(const Subschema & object, const std::string & name, const Json & schema) {
        Subschema property = object.child(schema, "properties/" + name, name);
        const std::string rule = rule_name_of(property.rule);
        const bool displaces =
            rule.empty() || (rule != property.rule && (rule == "integral-part" || rule == "decimal-part"));
        object.require(!displaces, "properties", "llama.cpp reserves the name \"" + name + "\": rename the property");
        check(property);
    }

    void check_overriding(Subschema & schema, const std::string & keyword) {
        const Json & value = *schema.take(keyword);
        if (keyword == "$ref") {
            follow(schema, value);
        } else if (keyword == "const") {
            const Json * listed = schema.take("enum");
            const auto is_constant = [&](const Json & each) { return each == value; };
            schema.require(listed == nullptr || std::any_of(listed->begin(), listed->end(), is_constant), "enum",
                           "it lacks the value of \"const\"");
        } else {
            schema.require(value.is_array() && !value.empty(), keyword, "it must be a list that is not empty");
            for (size_t i = 0; keyword != "enum" && i < value.size(); ++i) {
                const std::string index = std::to_string(i);
                const std::string name = keyword == "allOf" ? "" : schema.rule.empty() ? "alternative-" + index : index;
                check(schema.child(value.at(i), keyword + "/" + std::to_string(i), name));
            }
        }
        if (keyword == "oneOf") {
            check_exclusive(schema, value);
        } else if (keyword == "allOf") {
            check_merge(schema, value);
        }
    }

    void follow(const Subschema & schema, const Json & reference) {
        const Json * target = document_.target_of(reference);
        schema.require(target != nullptr, "$ref", "it must point to a part of this schema, as \"#/$defs/Name\" does");
        const auto pointer = reference.get<std::string>();
        if (references_.insert(pointer).second) {
            unchecked_targets_.emplace_back(*target, pointer, "ref" + rule_name_of(pointer.substr(1)), edits_);
        }
    }

    // The converter treats oneOf as anyOf, which is right only if no value can satisfy two alternatives.
    void check_exclusive(const Subschema & schema, const Json & alternatives) {
        for (size_t i = 0; i < alternatives.size(); ++i) {
            for (size_t j = 0; j < alternatives.size(); ++j) {
                if (i != j && document_.may_satisfy(alternatives.at(i), alternatives.at(j))) {
                    schema.require(false, "oneOf",
                                   "a value may satisfy both alternatives " + std::to_string(i) + " and " +
                                       std::to_string(j) +
                                       ": write anyOf, or tell them apart by a required property with a \"const\"");
                }
            }
        }
    }

    // For allOf, the converter keeps the values of one enum, or else writes an object with all the parts' properties.
    void check_merge(const Subschema & schema, const Json & parts) {
        const Json * type = member_of(schema.json, "type");
        schema.require(type == nullptr || *type == "object" || *type == "string", "allOf",
                       "it is ignored beside this \"type\": remove \"type\"");
        std::set<std::string> names;
        for (const Json & listed : parts) {
            const Json * reference = member_of(listed, "$ref");
            const Json & part = reference != nullptr ? *document_.target_of(*reference) : listed;
            const char * overriding = overriding_keyword(part);
            const bool is_plain = !part.contains("type") || part.at("type").is_string();
            bool is_kept = is_plain && overriding == nullptr && document_.written_types(part) == json_types::object &&
                           (parts.size() == 1 || !part.contains("additionalProperties"));
            if (const Json * properties = member_of(part, "properties"); is_kept && properties != nullptr) {
                for (const auto & item : properties->items()) {
                    is_kept &= names.insert(item.key()).second;
                    check_property(schema, item.key(), Json::object());
                }
            } else if (is_plain && parts.size() == 1 && overriding != nullptr && part.contains("enum")) {
                const std::vector<const Json *> values = listed_values(part);
                is_kept = std::all_of(values.begin(), values.end(),
                                      [&](const Json * value) { return names.insert(value->dump()).second; });
            }
            schema.require(is_kept, "allOf",
                           "it must hold one enum, or objects with different properties and no "
                           "\"additionalProperties\": merge its parts into one schema");
        }
    }

    // The converter finds a $ref's grammar rule by name, so no other subschema may have a rule of the same name.
    void check_rule_names() {
        for (const std::string & pointer : references_) {
            const std::set<std::string> & places = places_of_rule_["ref" + rule_name_of(pointer.substr(1))];
            const auto rival = std::find_if(places.begin(), places.end(), [&](const std::string & place) {
                return place != pointer && place.rfind(pointer + "/allOf/", 0) != 0;
            });
            if (rival != places.end()) {
                throw std::invalid_argument("\"$ref\" to " + pointer +
                                            " cannot be enforced: llama.cpp confuses it with " + *rival +
                                            ": give it a name that differs in ASCII letters or digits");
            }
        }
    }

    const Json & root_;
    SchemaDocument document_;
    std::set<std::string> references_;
    std::deque<Subschema> unchecked_targets_;
    std::map<std::string, std::set<std::string>> places_of_rule_;
    Edits edits_;
};

} // namespace

Json enforceable_schema(const Json & schema) {
    return SchemaChecker(schema).run();
}

} // namespace ggml_paged
