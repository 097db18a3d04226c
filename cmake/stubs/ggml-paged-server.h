// The hooks of server-context.cpp under -DGGML_PAGED=OFF. The server's pointer to a Server stays null.
#pragma once

#include "ggml-paged-requests.h"

namespace ggml_paged::by_version {
struct ServerAccess;
} // namespace ggml_paged::by_version

namespace ggml_paged::hooks {

template <typename Impl>
class ServerSlots;

template <typename Impl>
class Server {
public:
    static bool start(Impl &) { return true; }
    static void stop(Impl &) {}
    bool after_save(const server_slot &, const server_task &) { return true; }
    void before_step() {}
    void start_batch() {}
    void before_prompt(const server_slot &) {}
    bool takes(server_task &, bool) { return false; }
    void before_decode() {}
    void after_decode(int, int) {}
    void on_token(server_slot &, bool &) {}
    void report(server_task_result_metrics &) {}
};

} // namespace ggml_paged::hooks
