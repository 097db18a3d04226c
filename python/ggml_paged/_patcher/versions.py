"""The hooks that an older tree gets instead of one whose place it lacks."""

from .patterns import CELLS, SERVER, SERVER_CONTEXT, before, function, route, struct
from .places import Hook

_CELLS_FILE = "src/llama-kv-cells.h"


def _at_call(name: str, caller: str, call: str, sequence: str) -> Hook:
    action = "add" if call == "seq_pos_inc" else "remove"
    return Hook(
        f"{name}, in {caller}",
        _CELLS_FILE,
        f"        if (paged) paged_index.{action}(*paged, {sequence}, pos[i], i);",
        within=(CELLS, function(caller, "i")),
        after=(before(rf"{call}\s*\("),),
    )


# Where seq_pos_inc and seq_pos_dec are not told the cell, their callers are hooked, and we keep the index of the cells.
CELL_GAINS = (
    Hook("index declarations", _CELLS_FILE, '#include "cpp/versions/cell_index.h"', after=(before(r"struct\s+\w+"),)),
    Hook(
        "cell index",
        _CELLS_FILE,
        "    ggml_paged::by_version::CellIndex paged_index; "
        "const auto & seq_pos_get(llama_seq_id s) const { return paged_index.of(s); }",
        within=(CELLS,),
        after=(r"\bpublic\s*:",),
    ),
    Hook("index cleared", _CELLS_FILE, "        paged_index.clear();", within=(CELLS, function("reset"))),
    _at_call("cell gains", "seq_add", "seq_pos_inc", "seq_id"),
    _at_call("cell gains", "seq_keep", "seq_pos_inc", "seq_id"),
    _at_call("cell gains", "seq_pos_add", "seq_pos_inc", "s"),
)
CELL_LOSES = (
    _at_call("cell loses", "seq_rm", "seq_pos_dec", "seq_id"),
    _at_call("cell loses", "seq_pos_rm", "seq_pos_dec", "s"),
)

# This server never takes a task in the middle of a step.
QUEUE = (
    Hook(
        "queue",
        SERVER_CONTEXT,
        "        if (paged && paged->takes(task, false)) return;",
        within=(SERVER, r"\bvoid\s+" + function("process_single_task")),
    ),
)

# In these trees, the route /props builds its answer itself.
VERSION = (
    Hook(
        "version",
        SERVER_CONTEXT,
        "        ggml_paged::hooks::add_props(props);",
        within=(route("get_props"),),
        after=(r"\bjson\s+props\s*=[^;]*;",),
    ),
)

# This server keeps and prints its metrics in server-context.cpp, and does not count cached tokens.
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
        after=(before(r"res->data\s*=\s*prometheus\b"),),
    ),
)
