#include "cpp/fused/graph_editor.h"

#include <ggml-cpp.h>

#include <algorithm>
#include <cstring>

namespace ggml_paged {
namespace {

constexpr size_t max_sources = 8;

bool is_output(const ggml_tensor & node) {
    return (node.flags & GGML_TENSOR_FLAG_OUTPUT) != 0;
}

} // namespace

GraphEditor::GraphEditor(ggml_cgraph & graph)
    : nodes_(ggml_graph_nodes(&graph), ggml_graph_nodes(&graph) + ggml_graph_n_nodes(&graph)) {
    for (ggml_tensor * node : nodes_) {
        places_.emplace(node, places_.size());
        for (const ggml_tensor * source : node->src) {
            if (source != nullptr && source != node) { // The result of a CPY may be its own source.
                users_[source].push_back(node);
            }
        }
    }
}

const GraphEditor::Nodes & GraphEditor::users(const ggml_tensor * tensor) const {
    static const Nodes none;
    const auto found = users_.find(tensor);
    return found != users_.end() ? found->second : none;
}

ggml_tensor * GraphEditor::only_user(const ggml_tensor * tensor) const {
    return users(tensor).size() == 1 && !is_output(*tensor) ? users(tensor)[0] : nullptr;
}

GraphEditor::Nodes GraphEditor::uses_between(const ggml_tensor * memory, const ggml_tensor * first,
                                             const ggml_tensor * last) const {
    const auto is_in_memory = [&](const ggml_tensor * source) {
        return source != nullptr && memory_of(source) == memory;
    };
    Nodes uses;
    for (size_t i = places_.at(first) + 1; i < places_.at(last); ++i) {
        if (!is_view(*nodes_[i]) && std::any_of(std::begin(nodes_[i]->src), std::end(nodes_[i]->src), is_in_memory)) {
            uses.push_back(nodes_[i]);
        }
    }
    return uses;
}

void GraphEditor::replace(ggml_tensor & node, std::initializer_list<ggml_tensor *> sources, ggml_custom_op_t compute,
                          void * data) {
    const ggml_context_ptr context(ggml_init({ggml_tensor_overhead(), nullptr, true}));
    Nodes arguments(sources);
    // Should a fork's graph be fused for some batches only, this source makes ggml's allocator plan again. It would not
    // notice a new source that is a view.
    arguments.resize(max_sources);
    arguments.push_back(arguments[0]->view_src != nullptr ? arguments[0]->view_src : arguments[0]);
    const ggml_tensor * custom = ggml_custom_4d(context.get(), GGML_TYPE_F32, 1, 1, 1, 1, arguments.data(),
                                                static_cast<int>(arguments.size()), compute, GGML_N_TASKS_MAX, data);
    const ggml_tensor old = node;
    node.op = GGML_OP_CUSTOM;
    std::memcpy(node.op_params, custom->op_params, sizeof(node.op_params));
    std::copy(std::begin(custom->src), std::end(custom->src), node.src);
    for (const ggml_tensor * source : arguments) {
        if (source != nullptr) {
            users_[source].push_back(&node);
        }
    }
    for (ggml_tensor * source : old.src) {
        release(node, source);
    }
}

void GraphEditor::erase(ggml_tensor & node) {
    const ggml_tensor old = node;
    node.op = GGML_OP_NONE;
    node.ne[0] = 0;
    node.view_src = nullptr;
    node.view_offs = 0;
    node.data = nullptr;
    std::fill(std::begin(node.src), std::end(node.src), nullptr);
    for (ggml_tensor * source : old.src) {
        release(node, source);
    }
}

// A node that works in place may matter for what it leaves in memory, so it stays even with no users.
void GraphEditor::release(const ggml_tensor & user, ggml_tensor * source) {
    if (source == nullptr || source == &user) {
        return;
    }
    Nodes & users = users_[source];
    users.erase(std::find(users.begin(), users.end(), &user));
    if (users.empty() && places_.count(source) != 0 && !is_output(*source) &&
        (source->view_src == nullptr || is_view(*source))) {
        erase(*source);
    }
}

} // namespace ggml_paged
