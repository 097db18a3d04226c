// Stands in for ggml-cuda, so that llama.cpp can offload layers to the emulated GPUs. EMULATOR_GPUS lists the GPUs to
// show, with one digit each for an index into driver.h's list.
//
// The paged attention node goes through the same two hooks as in ggml-cuda. As there, its launches are captured, and
// then replayed for as long as the node stays the same. Every other op runs on the CPU back end. A graph is only
// queued, and is computed when the host waits for it.
//
// With EMULATOR_AS_METAL set, the back end has Metal's name, and reserves what Metal does for flash attention.
#include "cuda/hooks/ggml-paged-cuda-hooks.h"
#include "driver.h"
#include "report.h"
#include "timeline.h"

#include <ggml-backend-impl.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <ggml-impl.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <utility>

namespace {

struct Device {
    int gpu;
    std::string name;
    std::string address;
    ggml_backend_device device;
    ggml_backend_buffer_type memory;
};

std::deque<Device> & devices() {
    static auto * all = new std::deque<Device>; // This is never freed, because ggml may use it during exit.
    return *all;
}

template <typename Object>
Device & device_of(Object * object) {
    return *static_cast<Device *>(object->context);
}

// With EMULATOR_UNHOOKED set, this back end acts as a ggml-cuda that was built without the hooks.
bool is_paged_attention(const ggml_tensor * node) {
    return ggml_paged::hooks::is_cuda_attention(node) && std::getenv("EMULATOR_UNHOOKED") == nullptr;
}

// `verify` takes its tolerance from how far stock's modes differ. ggml-cuda's flash attention keeps q, its weights and
// its sums in f16, and the CPU's does not. Rounding q and the result once imitates the smallest part of that error.
void round_to_f16(const ggml_tensor & t) {
    for (int64_t row = 0; row < ggml_nrows(&t); ++row) {
        const size_t offset =
            row % t.ne[1] * t.nb[1] + row / t.ne[1] % t.ne[2] * t.nb[2] + row / t.ne[1] / t.ne[2] * t.nb[3];
        auto * values = reinterpret_cast<float *>(static_cast<char *>(t.data) + offset);
        for (int64_t i = 0; i < t.ne[0]; ++i) {
            values[i] = ggml_fp16_to_fp32(ggml_fp32_to_fp16(values[i]));
        }
    }
}

// The caches hold KV and recurrent state. A copy that the scheduler has made of one has a # in its name.
bool is_cache(const ggml_tensor & tensor) {
    return std::strncmp(tensor.name, "cache_", 6) == 0 && std::strchr(tensor.name, '#') == nullptr;
}

// Holds a node and its sources as they were when the node was queued, since the host may build another graph over them.
class QueuedNode {
public:
    explicit QueuedNode(const ggml_tensor & node) : node_(node) {
        for (const ggml_tensor * source : node.src) {
            sources_.push_back(source != nullptr ? *source : ggml_tensor{});
        }
    }

    bool compute(ggml_backend_t cpu) {
        for (size_t i = 0; i < sources_.size(); ++i) {
            node_.src[i] = node_.src[i] != nullptr ? &sources_[i] : nullptr;
        }
        ggml_tensor * node = &node_;
        ggml_cgraph graph{};
        graph.nodes = &node;
        graph.size = graph.n_nodes = 1;
        if (node_.op != GGML_OP_FLASH_ATTN_EXT) {
            return ggml_backend_graph_compute(cpu, &graph) == GGML_STATUS_SUCCESS;
        }
        emulator::spend(0.01);
        emulator::count("stock attention");
        emulator::count("stock attention over " + std::to_string(sources_[1].ne[1]) + " cells");
        emulator::count("cells under stock attention", sources_[1].ne[1] * sources_[1].ne[3]);
        round_to_f16(sources_[0]);
        const ggml_status status = ggml_backend_graph_compute(cpu, &graph);
        round_to_f16(node_);
        return status == GGML_STATUS_SUCCESS;
    }

private:
    ggml_tensor node_;
    std::vector<ggml_tensor> sources_;
};

class Stream {
public:
    explicit Stream(const Device & device) : device_(device) { ggml_backend_cpu_set_n_threads(cpu_.get(), 1); }

    Stream(const Stream &) = delete;
    Stream & operator=(const Stream &) = delete;

    ~Stream() {
        emulator::finish(this);
        if (captures_ > 0 && !is_for_trial_) {
            std::fprintf(stderr, "emulator: %s captured %d and replayed %d\n", device_.name.c_str(), captures_,
                         replays_);
        }
    }

    ggml_status compute(ggml_cgraph * graph) {
        cudaSetDevice(device_.gpu);
        is_for_trial_ = graph->n_nodes > 0 && std::string(ggml_graph_node(graph, -1)->name) == "paged_trial";
        emulator::is_in_trial = is_for_trial_;
        const ggml_status status = compute_nodes(graph);
        emulator::is_in_trial = false;
        return status;
    }

private:
    struct Recording {
        std::string node;
        emulator::Capture capture;
    };

    void use_caches_of(const ggml_tensor & node) const {
        for (const ggml_tensor * source : node.src) {
            const ggml_tensor * whole = source != nullptr && source->view_src != nullptr ? source->view_src : source;
            if (whole != nullptr && is_cache(*whole)) {
                emulator::start_using(this, *whole);
            }
        }
    }

    ggml_status compute_nodes(ggml_cgraph * graph) {
        emulator::count("graphs");
        emulator::count("new graphs", std::exchange(latest_graph_, graph->uid) != graph->uid ? 1 : 0);
        for (int i = 0; i < graph->n_nodes; ++i) {
            use_caches_of(*graph->nodes[i]);
            if (!is_paged_attention(graph->nodes[i])) {
                enqueue([this, node = QueuedNode(*graph->nodes[i])]() mutable { return node.compute(cpu_.get()); });
            } else if (!attend(graph->nodes[i])) {
                return GGML_STATUS_FAILED;
            }
        }
        return GGML_STATUS_SUCCESS;
    }

    // Work that fails later ends the process, as it does in ggml-cuda.
    template <typename Work>
    void enqueue(Work work) {
        emulator::enqueue(this, [this, work = std::move(work)]() mutable {
            int previous = 0;
            cudaGetDevice(&previous);
            cudaSetDevice(device_.gpu);
            const bool was_in_trial = std::exchange(emulator::is_in_trial, is_for_trial_);
            if (!work()) {
                GGML_ABORT("emulator: %s", cudaGetErrorString(cudaErrorUnknown));
            }
            emulator::is_in_trial = was_in_trial;
            cudaSetDevice(previous);
        });
    }

    std::string bytes_of(const ggml_tensor * node) const {
        std::string bytes(reinterpret_cast<const char *>(node), sizeof(*node));
        for (const ggml_tensor * source : node->src) {
            if (source != nullptr) {
                GGML_ASSERT(source->buffer->buft == &device_.memory);
                bytes.append(reinterpret_cast<const char *>(&source->data), sizeof(void *));
                bytes.append(reinterpret_cast<const char *>(source->ne), sizeof(source->ne));
                bytes.append(reinterpret_cast<const char *>(source->nb), sizeof(source->nb));
            }
        }
        return bytes;
    }

    bool attend(const ggml_tensor * node) {
        GGML_ASSERT(std::strchr(node->src[1]->name, '#') == nullptr && "the scheduler has copied the cache");
        Recording & recording = recordings_[node];
        if (std::string bytes = bytes_of(node); bytes != recording.node) {
            recording.node = std::move(bytes);
            ++captures_;
            if (!recording.capture.record([&](emulator::Capture * stream) {
                    return ggml_paged::hooks::launch_cuda_attention(node, stream);
                })) {
                return false;
            }
        } else {
            ++replays_;
        }
        enqueue([capture = recording.capture] { return capture.replay(); });
        return true;
    }

    const Device & device_;
    ggml_backend_ptr cpu_{ggml_backend_cpu_init()};
    std::map<const ggml_tensor *, Recording> recordings_;
    uint64_t latest_graph_ = 0;
    int captures_ = 0;
    int replays_ = 0;
    bool is_for_trial_ = false;
};

void count_transfer(const ggml_tensor & tensor) {
    emulator::require_finished(tensor.data, "a transfer through ggml");
    const std::string name = tensor.name;
    if (name.rfind("cache_k_l", 0) == 0 || name.rfind("cache_v_l", 0) == 0) {
        emulator::count("transfers of KV through ggml");
    }
}

// ggml-cuda's flash attention reads no iq4_nl. With EMULATOR_NO_KV_ROWS set, it takes no lists of cells, as on Vulkan.
bool lacks_flash_attention(const ggml_tensor * op) {
    return op->op == GGML_OP_FLASH_ATTN_EXT &&
           (op->src[1]->type == GGML_TYPE_IQ4_NL || op->src[2]->type == GGML_TYPE_IQ4_NL ||
            (op->src[5] != nullptr && std::getenv("EMULATOR_NO_KV_ROWS") != nullptr));
}

// ggml-cuda takes the matmuls of a large batch even if their weights are on the CPU.
bool offloads(ggml_backend_dev_t, const ggml_tensor * op) {
    constexpr int64_t min_tokens = 32;
    return (op->op == GGML_OP_MUL_MAT && op->ne[1] >= min_tokens) ||
           (op->op == GGML_OP_MUL_MAT_ID && op->ne[2] >= min_tokens);
}

bool is_metal() {
    return std::getenv("EMULATOR_AS_METAL") != nullptr;
}

// Metal keeps room for K and V in f16, and for a second copy of the cells that each sequence's list names.
size_t size_to_allocate(ggml_backend_buffer_type_t, const ggml_tensor * t) {
    if (t->op != GGML_OP_FLASH_ATTN_EXT || !is_metal()) {
        return ggml_nbytes(t);
    }
    const ggml_tensor & k = *t->src[1];
    const int64_t cells = k.ne[1] * k.ne[3] + (t->src[5] != nullptr ? ggml_nelements(t->src[5]) : 0);
    return ggml_nbytes(t) + sizeof(ggml_fp16_t) * cells * k.ne[2] * (k.ne[0] + t->src[2]->ne[0]);
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t bytes) {
    ggml_backend_buffer_i calls{};
    calls.free_buffer = [](ggml_backend_buffer_t buffer) { cudaFree(buffer->context); };
    calls.get_base = [](ggml_backend_buffer_t buffer) { return buffer->context; };
    calls.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
        std::memset(buffer->context, value, buffer->size);
    };
    calls.set_tensor = [](ggml_backend_buffer_t, ggml_tensor * to, const void * from, size_t offset, size_t size) {
        count_transfer(*to);
        std::memcpy(static_cast<char *>(to->data) + offset, from, size);
    };
    calls.get_tensor = [](ggml_backend_buffer_t, const ggml_tensor * from, void * to, size_t offset, size_t size) {
        count_transfer(*from);
        std::memcpy(to, static_cast<const char *>(from->data) + offset, size);
    };
    void * memory = nullptr;
    return cudaMalloc(&memory, bytes) == cudaSuccess ? ggml_backend_buffer_init(type, calls, memory, bytes) : nullptr;
}

ggml_backend_t open_stream(ggml_backend_dev_t device, const char *) {
    static ggml_guid guid = {'e', 'm', 'u', 'l'};
    ggml_backend_i calls{};
    calls.get_name = [](ggml_backend_t backend) { return ggml_backend_dev_name(backend->device); };
    calls.graph_compute = [](ggml_backend_t backend, ggml_cgraph * graph) {
        return static_cast<Stream *>(backend->context)->compute(graph);
    };
    calls.synchronize = [](ggml_backend_t backend) { emulator::finish(backend->context); };
    calls.get_tensor_async = [](ggml_backend_t backend, const ggml_tensor * from, void * to, size_t offset,
                                size_t size) {
        const char * bytes = static_cast<const char *>(from->data) + offset;
        emulator::enqueue(backend->context, [=] { std::memcpy(to, bytes, size); });
    };
    calls.free = [](ggml_backend_t backend) {
        delete static_cast<Stream *>(backend->context);
        delete backend;
    };
    return new ggml_backend{&guid, calls, device, new Stream(device_of(device))};
}

ggml_backend_device_i device_calls() {
    ggml_backend_device_i calls{};
    calls.get_name = calls.get_description = [](ggml_backend_dev_t d) { return device_of(d).name.c_str(); };
    calls.get_memory = [](ggml_backend_dev_t, size_t * free, size_t * total) { *free = *total = size_t{8} << 30; };
    calls.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    calls.get_props = [](ggml_backend_dev_t d, ggml_backend_dev_props * properties) {
        properties->name = properties->description = device_of(d).name.c_str();
        properties->type = GGML_BACKEND_DEVICE_TYPE_GPU;
        properties->device_id = device_of(d).address.c_str();
        ggml_backend_dev_memory(d, &properties->memory_free, &properties->memory_total);
    };
    calls.init_backend = open_stream;
    calls.get_buffer_type = [](ggml_backend_dev_t d) { return &device_of(d).memory; };
    calls.supports_buft = [](ggml_backend_dev_t d, ggml_backend_buffer_type_t type) { return type->device == d; };
    calls.supports_op = [](ggml_backend_dev_t, const ggml_tensor * op) {
        return op->op == GGML_OP_CUSTOM
                   ? is_paged_attention(op)
                   : !lacks_flash_attention(op) &&
                         ggml_backend_dev_supports_op(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), op);
    };
    calls.offload_op = offloads;
    return calls;
}

[[gnu::constructor]] void register_gpus() {
    const char * wanted = std::getenv("EMULATOR_GPUS");
    if (wanted == nullptr) {
        return;
    }
    static ggml_backend_reg registry{};
    registry.api_version = GGML_BACKEND_API_VERSION;
    registry.iface.get_name = [](ggml_backend_reg_t) { return is_metal() ? "MTL" : "CUDA"; };
    registry.iface.get_device_count = [](ggml_backend_reg_t) { return devices().size(); };
    registry.iface.get_device = [](ggml_backend_reg_t, size_t index) { return &devices()[index].device; };
    for (size_t index = 0; wanted[index] != '\0'; ++index) {
        Device & device = devices().emplace_back();
        device.gpu = wanted[index] - '0';
        device.name = "CUDA" + std::to_string(index);
        device.address = emulator::pci_bus_id(device.gpu) + "-v" + std::to_string(index);
        device.device = {device_calls(), &registry, &device};
        device.memory = {{}, &device.device, &device};
        device.memory.iface.get_name = [](ggml_backend_buffer_type_t type) { return device_of(type).name.c_str(); };
        device.memory.iface.alloc_buffer = allocate;
        device.memory.iface.get_alloc_size = size_to_allocate;
        device.memory.iface.get_alignment = [](ggml_backend_buffer_type_t) { return size_t{128}; };
    }
    ggml_backend_register(&registry);
}

} // namespace
