#include "cpp/common/host/cgroups.h"

#include <fstream>
#include <sstream>

namespace ggml_paged {
namespace {

// Returns a cgroup's path relative to its mount. /proc/self/cgroup gives paths from the top of the hierarchy, but a
// container may mount only its own subtree.
std::string path_below_mount(const std::string & group, const std::string & mount, const std::string & root) {
    std::ifstream mounts(root + "/proc/self/mountinfo");
    for (std::string line; std::getline(mounts, line);) {
        std::string skipped;
        std::string mounted;
        std::string place;
        std::istringstream(line) >> skipped >> skipped >> skipped >> mounted >> place;
        if (place == mount && (group + "/").rfind(mounted + "/", 0) == 0) {
            return group.substr(mounted.size());
        }
    }
    return group;
}

} // namespace

std::vector<std::string> cgroup_folders(const std::string & controller, const std::string & root) {
    std::vector<std::string> folders;
    const auto add_with_ancestors = [&](const std::string & mount, const std::string & group) {
        const std::string top = root + mount;
        for (std::string path = path_below_mount(group, mount, root);; path.erase(path.rfind('/'))) {
            folders.push_back(top + path);
            if (path.find('/') == std::string::npos) {
                return;
            }
        }
    };
    std::ifstream groups(root + "/proc/self/cgroup");
    for (std::string id, controllers, group;
         std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group);) {
        if (controllers.empty()) {
            add_with_ancestors("/sys/fs/cgroup", group);
        } else if (("," + controllers + ",").find("," + controller + ",") != std::string::npos) {
            // Controllers that share a hierarchy are mounted under their joint name, in either order, and each
            // controller's own name usually links to that.
            add_with_ancestors("/sys/fs/cgroup/" + controllers, group);
            add_with_ancestors("/sys/fs/cgroup/" + controller, group);
        }
    }
    return folders;
}

std::optional<int64_t> number_in(const std::string & path, const std::string & label) {
    std::ifstream file(path);
    for (std::string word; !label.empty() && file >> word && word != label;) {
    }
    int64_t number = 0;
    return file >> number ? std::optional(number) : std::nullopt;
}

} // namespace ggml_paged
