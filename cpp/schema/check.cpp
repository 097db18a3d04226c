#include "cpp/schema/check.h"

#include "cpp/schema/document.h"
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

// The converter names a rule after its schema's place, with one hyphen for each run of other characters.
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

// One part of a schema, with the keywords that no check has accounted for yet.
class Subschema {
public:
    Subschema(const Json & json, std::string place, std::string rule, int32_t depth = 0)
        : json(json), place(std::move(place)), rule(std::move(rule)), depth_(depth) {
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
        return {schema, place + "/" + steps, rule + (rule.empty() || name.empty() ? "" : "-") + name, depth_ + 1};
    }

    // Returns the keyword's value, or null, and counts the keyword as checked.
    const Json * take(const std::string & keyword) {
        unchecked.erase(keyword);
        return member_of(json, keyword);
    }

    void require(bool holds, const std::string & keyword, const std::string & otherwise) const {
        if (!holds) {
            throw std::invalid_argument("\"" + keyword + "\" at " + place + " cannot be enforced: " + otherwise);
        }
    }

    const Json & json;
    std::string place; // This is a JSON pointer, such as #/properties/age.
    std::string rule;  // This is the converter's name for the schema, before rule_name_of.
    std::set<std::string> unchecked;

private:
    int32_t depth_;
};

// Takes a pair such as minItems and maxItems. With no upper limit, the second of the result is infinite.
std::pair<double, double> take_counts(Subschema & schema, const std::string & noun) {
    const auto count = [&](const std::string & keyword, double otherwise) {
        const Json * value = schema.take(keyword);
        const bool is_counted = value == nullptr || (value->is_number_integer() && value->get<double>() >= 0 &&
                                                     value->get<double>() <= max_repetitions);
        schema.require(is_counted, keyword,
                       "a grammar counts from 0 to " + std::to_string(max_repetitions) + ": lower it or remove it");
        return value != nullptr ? value->get<double>() : otherwise;
    };
    const std::pair counts = {count("min" + noun, 0), count("max" + noun, INFINITY)};
    schema.require(counts.first <= counts.second, "min" + noun, "it is above \"max" + noun + "\"");
    return counts;
}

// Returns the last integer that the bound allows. `inwards` is 1 for a lower bound, and -1 for an upper one.
std::optional<int64_t> take_bound(Subschema & schema, const char * inclusive, const char * exclusive, int inwards) {
    const bool is_exclusive = !schema.json.contains(inclusive);
    const char * keyword = is_exclusive ? exclusive : inclusive;
    schema.require(is_exclusive || !schema.json.contains(exclusive), exclusive,
                   std::string("it is ignored beside \"") + inclusive + "\": keep one of them");
    const Json * bound = schema.take(keyword);
    if (bound == nullptr || (!is_exclusive && bound->dump() == std::to_string(inwards > 0 ? INT64_MIN : INT64_MAX))) {
        return std::nullopt; // The converter takes the limits of int64_t as no bound, and writes fewer digits anyway.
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

// With one bound alone, the converter allows 190 for a minimum of 1900, and -01 for a maximum of -1.
void check_integer(Subschema & schema) {
    const std::optional<int64_t> lowest = take_bound(schema, "minimum", "exclusiveMinimum", 1);
    const std::optional<int64_t> highest = take_bound(schema, "maximum", "exclusiveMaximum", -1);
    const char * lower = schema.json.contains("minimum") ? "minimum" : "exclusiveMinimum";
    const char * upper = schema.json.contains("maximum") ? "maximum" : "exclusiveMaximum";
    if (lowest && highest) {
        schema.require(*lowest <= *highest, lower, "no integer lies between the bounds");
    } else if (lowest) {
        const std::string digits = std::to_string(*lowest);
        schema.require(*lowest < 0 || digits.find('0') >= digits.size() - 1, lower, "add a \"maximum\"");
    } else if (highest) {
        schema.require(*highest >= 0, upper, "add a \"minimum\"");
    }
}

bool has_grammar_for_format(const Json & schema) {
    const Json * format = member_of(schema, "format");
    const std::string name = format != nullptr && format->is_string() ? format->get<std::string>() : "";
    return name == "date" || name == "time" || name == "date-time" || name.rfind("uuid", 0) == 0;
}

void check_string(Subschema & schema) {
    const Json * pattern = schema.take("pattern");
    const bool has_pattern = pattern != nullptr && pattern->dump() != R"("")";
    if (has_pattern) {
        const std::string fault =
            pattern->is_string() ? fault_of_pattern(pattern->get<std::string>()) : "it is no text";
        schema.require(fault.empty(), "pattern", fault);
    }
    const auto [fewest, most] = take_counts(schema, "Length");
    if (has_pattern || has_grammar_for_format(schema.json)) {
        schema.require(fewest == 0 && std::isinf(most), fewest > 0 ? "minLength" : "maxLength",
                       has_pattern ? "it is ignored beside \"pattern\": put the count in the pattern"
                                   : "it is ignored beside this \"format\": remove it");
    }
}

// The converter reads the first of these keywords that a schema has, and nothing beside it.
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

// Returns what to do about a keyword that no check has taken.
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
    return constrained == json_types::number
               ? "only integers can have bounds: use \"type\": \"integer\" or an \"enum\", or remove it"
               : "add the \"type\" that it applies to";
}

class SchemaChecker {
public:
    explicit SchemaChecker(const Json & root) : root_(root), document_(root) {}

    void run() {
        Subschema root(root_, "#", "");
        root.take("$id"); // Anywhere else, $id would change what references mean.
        check(root);
        for (; !unchecked_targets_.empty(); unchecked_targets_.pop_front()) {
            check(unchecked_targets_.front());
        }
        check_rule_names();
    }

private:
    void check(Subschema schema) {
        places_of_rule_[rule_name_of(schema.rule)].insert(schema.place);
        writes_date_time_ |= schema.json.contains("format") && schema.json.at("format") == "date-time";
        schema.take("type");
        schema.require(declared_types(schema.json) != 0, "type", "it must name JSON's types, such as \"string\"");
        const char * overriding = overriding_keyword(schema.json);
        const uint32_t types = document_.written_types(schema.json);
        if (overriding != nullptr) {
            check_overriding(schema, overriding);
            schema.require((types & ~declared_types(schema.json)) == 0, "type",
                           std::string("\"") + overriding + "\" allows other types: make them agree");
        } else if (types != json_types::all || schema.json.contains("type")) {
            check_types(schema, types);
        } else {
            schema.take("additionalProperties"); // It is absent or true here.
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
        schema.take("additionalItems"); // It applies only past a tuple's end, where the grammar writes nothing.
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
            // The converter's rule for the other names allows broken escapes, and escaped spellings of the listed
            // names.
            schema.require(names.empty(), "additionalProperties",
                           "beside \"properties\" it must be false or absent: list every property");
            if (*additional != true) {
                check(schema.child(*additional, "additionalProperties", "additional-value"));
            }
        }
        const Json * keys = member_of(schema.json, "propertyNames");
        if (keys != nullptr && keys->dump() == R"({"type":"string"})") {
            schema.take("propertyNames");
        }
    }

    // A property of the root gives its own name to its rule, which must not displace a rule of the converter's.
    void check_property(const Subschema & object, const std::string & name, const Json & schema) {
        Subschema property = object.child(schema, "properties/" + name, name);
        const std::string rule = rule_name_of(property.rule);
        const bool displaces =
            rule.empty() || (rule != property.rule && (rule == "integral-part" || rule == "decimal-part"));
        object.require(!displaces, "properties", "llama.cpp reserves the name \"" + name + "\": rename the property");
        const bool wrote_date_time = writes_date_time_;
        check(property);
        if (rule == "date-time" && rule != property.rule && !wrote_date_time && !writes_date_time_) {
            displaced_date_time_.emplace(object);
        }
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
            unchecked_targets_.emplace_back(*target, pointer, "ref" + rule_name_of(pointer.substr(1)));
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

    // The converter keeps the values of one enum, or else writes an object with the properties of all the parts.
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

    // The converter takes any rule that already has a reference's name for the rule of that reference.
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
        if (displaced_date_time_) {
            displaced_date_time_->require(!writes_date_time_, "properties",
                                          "a property named date_time hides the format date-time: rename the property");
        }
    }

    const Json & root_;
    SchemaDocument document_;
    std::set<std::string> references_;
    std::deque<Subschema> unchecked_targets_;
    std::map<std::string, std::set<std::string>> places_of_rule_;
    bool writes_date_time_ = false;
    std::optional<Subschema> displaced_date_time_;
};

} // namespace

void require_enforceable(const Json & schema) {
    SchemaChecker(schema).run();
}

} // namespace ggml_paged
