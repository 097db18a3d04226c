#include "cpp/schema/formats.h"

#include <map>

namespace ggml_paged {
namespace {

std::map<std::string, StringFormat> all_formats() {
    const std::string year = R"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]))";
    const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
    const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
    const std::string date = "(" + year + "-" + day + R"(|(\d\d)" + fourth + "|" + fourth + "00)-02-29)";
    const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
    const std::string time = minute + R"(:[0-5]\d(\.\d{1,6})?(Z|[+-])" + minute + ")";

    const std::string count = R"(\d{1,6})";
    const std::string minutes = count + "M(" + count + "S)?";
    const std::string hours = "T(" + count + "H(" + minutes + ")?|" + minutes + "|" + count + "S)";
    const std::string months = count + "M(" + count + "D)?";
    const std::string days = "(" + count + "Y(" + months + ")?|" + months + "|" + count + "D)";
    const std::string duration = "P(" + days + "(" + hours + ")?|" + hours + "|" + count + "W)";

    // A host name has at most 253 characters, so the labels are shorter in a name that has many.
    const std::string label = "[A-Za-z0-9](-?[A-Za-z0-9]){0,30}";
    const std::string short_label = "[A-Za-z0-9](-?[A-Za-z0-9]){0,19}";
    const std::string host =
        "((" + label + R"(\.){0,3})" + label + "|(" + short_label + R"(\.){4,5})" + short_label + ")";
    const std::string email = R"([\w%'+-]{1,40}(\.[\w%'+-]{1,24}){0,3}@()" + label + R"(\.){1,4}[A-Za-z]{2,24})";
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    const std::string hex = "[0-9a-fA-F]";
    const std::string group = hex + "{1,4}";
    const std::string groups = "(" + group + "(:" + group + "){0,2})?";
    const std::string ipv6 = "(" + group + ":){7}" + group + "|(" + group + "(:" + group + "){0,3})?::" + groups;

    const std::string in_url = R"(([\w.~!$&'()*+,;=:@/?-]|%)" + hex + "{2})";
    const std::string tail = "([/?]" + in_url + "{0,400})?(#" + in_url + "{0,100})?";
    const std::string uri = "[a-z][a-z0-9]{1,15}://" + host + R"((:[1-9]\d{0,3}|:[1-5]\d{4})?)" + tail;
    const auto uuid = [&](const std::string & version, const std::string & variant) {
        return StringFormat{
            hex + "{8}-" + hex + "{4}-" + version + hex + "{3}-" + variant + hex + "{3}-" + hex + "{12}", 36, 36};
    };

    std::map<std::string, StringFormat> formats = {{"date", {date, 10, 10}},
                                                   {"time", {time, 9, 21}},
                                                   {"date-time", {date + "T" + time, 20, 32}},
                                                   {"duration", {duration, 3, 44}},
                                                   {"email", {email, 6, 388}},
                                                   {"idn-email", {email, 6, 388}},
                                                   {"hostname", {host, 1, 247}},
                                                   {"idn-hostname", {host, 1, 247}},
                                                   {"ipv4", {"(" + octet + R"(\.){3})" + octet, 7, 15}},
                                                   {"ipv6", {ipv6, 2, 39}},
                                                   {"uri", {uri, 6, 1774}},
                                                   {"iri", {uri, 6, 1774}},
                                                   {"uuid", uuid(hex, hex)}};
    for (const std::string version : {"1", "2", "3", "4", "5", "6", "7", "8"}) {
        formats["uuid" + version] = uuid(version, "[89abAB]");
    }
    for (const char * name :
         {"uri-reference", "iri-reference", "uri-template", "json-pointer", "relative-json-pointer", "regex"}) {
        formats[name] = {};
    }
    return formats;
}

} // namespace

const StringFormat * string_format_named(const std::string & name) {
    static const std::map<std::string, StringFormat> formats = all_formats();
    const auto found = formats.find(name);
    return found != formats.end() ? &found->second : nullptr;
}

} // namespace ggml_paged
