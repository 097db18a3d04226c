// Finds the cgroups that limit this process. On a system without cgroups there are none.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ggml_paged {

// Returns the folders of the process's cgroups and of all their ancestors, in version 2 and in version 1's hierarchy
// for `controller`. Some of the folders may not exist. `root` is the folder that holds proc and sys.
std::vector<std::string> cgroup_folders(const std::string & controller, const std::string & root);

// Returns the number that follows `label` in the file, or with no label the number that the file starts with.
std::optional<int64_t> number_in(const std::string & path, const std::string & label = "");

} // namespace ggml_paged
