"""Variants of hooks, for older trees that have no place for the usual hook."""

from .patterns import CELLS, SERVER, SERVER_CONTEXT, before, block, code, function, route, struct
from .places import Hook

_CELLS_FILE = "src/llama-kv-cells.h"
CELL_STATE = (
    "std::shared_ptr<ggml_paged::CellTables> paged; "
    "friend class ggml_paged::CellTables; friend struct ggml_paged_cache_access;"
)


def _at_call(name: str, caller: str, call: str, sequence: str) -> Hook:
    action = "add" if call == "seq_pos_inc" else "remove"
    return Hook(
        f"{name}, in {caller}",
        _CELLS_FILE,
        f"        if (paged) paged_index.{action}(*paged, {sequence}, pos[i], i);",
        within=(CELLS, function(caller, "i")),
        after=(before(code(f"{call}(")),),
    )


# In these trees seq_pos_inc and seq_pos_dec are not told the cell. So their callers get the hooks, and we keep our own
# index of each sequence's cells.
CELL_GAINS = (
    Hook("index declarations", _CELLS_FILE, '#include "cpp/versions/cell_index.h"', after=(before(code("struct")),)),
    Hook(
        "cell index",
        _CELLS_FILE,
        f"    {CELL_STATE} ggml_paged::by_version::CellIndex paged_index; "
        "const auto & seq_pos_get(llama_seq_id s) const { return paged_index.of(s); }",
        within=(CELLS,),
        after=(code("public:"),),
        includes="cell state",
    ),
    Hook(
        "index cleared",
        _CELLS_FILE,
        "        if (paged) { ggml_paged::hooks::cells_clear(*paged); } paged_index.clear();",
        within=(CELLS, function("reset")),
        includes="cells clear",
    ),
    _at_call("cell gains", "seq_add", "seq_pos_inc", "seq_id"),
    _at_call("cell gains", "seq_keep", "seq_pos_inc", "seq_id"),
    _at_call("cell gains", "seq_pos_add", "seq_pos_inc", "s"),
)
CELL_LOSES = (
    _at_call("cell loses", "seq_rm", "seq_pos_dec", "seq_id"),
    _at_call("cell loses", "seq_pos_rm", "seq_pos_dec", "s"),
)

# In these trees each kind of memory allocates its own buffers.
STATE_MEMORY = (
    Hook(
        "state memory, recurrent",
        "src/llama-memory-recurrent.cpp",
        "        buft = ggml_paged::hooks::lazy_if_on_cpu(buft);",
        within=(function("llama_memory_recurrent::llama_memory_recurrent"),),
        after=(block("if (offload"),),
    ),
)

# In these trees the server never takes a task in the middle of a step.
QUEUE = (
    Hook(
        "queue",
        SERVER_CONTEXT,
        "        if (paged && paged->takes(task, false)) return;",
        within=(SERVER, function("void process_single_task")),
    ),
)

# In these trees the route /props builds its answer itself.
VERSION = (
    Hook(
        "version",
        SERVER_CONTEXT,
        "        ggml_paged::hooks::add_props(props, params);",
        within=(route("get_props"),),
        after=(code("json props = ...;"),),
    ),
)

# In these trees the server keeps and prints its metrics in server-context.cpp, and does not count cached tokens.
COUNTERS = (
    Hook(
        "counters",
        SERVER_CONTEXT,
        "    ggml_paged::ServerStats paged; uint64_t n_prompt_cached = 0;",
        within=(struct("server_metrics"),),
    ),
    Hook(
        "cached tokens",
        SERVER_CONTEXT,
        "        n_prompt_cached += slot.n_prompt_tokens_cache;",
        within=(struct("server_metrics"), function("on_prompt_eval")),
    ),
)
METRICS_PRINTED = (
    Hook(
        "metrics, printed",
        SERVER_CONTEXT,
        "        prometheus << res_task->paged;",
        within=(route("get_metrics"),),
        after=(before(code("res->data = prometheus")),),
    ),
)

# In these trees a slot has no struct of statistics, and copies each figure into its result's timings.
CACHE_REPORT = (
    Hook(
        "cache report",
        "tools/server/server-task.h",
        "    ggml_paged::CacheReport paged;",
        within=(struct("result_timings"),),
    ),
    Hook(
        "slot's cache report",
        SERVER_CONTEXT,
        "    ggml_paged::CacheReport paged_cache;",
        within=(struct("server_slot"),),
    ),
    Hook(
        "cache report, copied",
        SERVER_CONTEXT,
        "        timings.paged = paged_cache;",
        within=(struct("server_slot"), function("get_timings")),
        after=(code("result_timings timings;"),),
    ),
)
CACHE_REPORT_PRINTED = (
    Hook(
        "cache report, printed",
        "tools/server/server-task.cpp",
        "    ggml_paged::hooks::add_timings(paged, base);",
        within=(function("result_timings::to_json"),),
        after=(code("json base = ...;"),),
    ),
)
