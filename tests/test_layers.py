"""The layout of the sources: dependencies point one way, as docs/architecture.md draws them."""

import ast
import graphlib
import os
import re
from collections import Counter
from pathlib import Path

import pytest

from support import BUILD, ROOT

LLAMA_CPP = BUILD / "llama.cpp"
SUFFIXES = (".h", ".c", ".cpp", ".cu")

# A layer may include its own files, and those of the layers that it names. "ggml", "llama.cpp" (its library),
# "programs" (llama.cpp's common library and server) and "system" (the operating system's headers) are not ours.
CORE = {"ggml_paged", "cpp/common"}
ABOVE_LLAMA = CORE | {"cpp/llama", "cpp/scheduler", "cpp/cache", "ggml", "llama.cpp"}
MAY_INCLUDE = {
    "ggml_paged": set(),
    "cpp/common": {"ggml_paged", "ggml", "system"},
    "cuda": {"cpp/common"},
    "cuda/hooks": {"ggml"},
    "cpp/simd": CORE,
    "cpp/matmul": CORE | {"cpp/simd", "cpp/versions", "ggml"},
    "cpp/fused": CORE | {"cpp/simd", "cpp/matmul", "ggml"},
    "cpp/attention": CORE | {"ggml"},
    "cpp/attention/cpu": CORE | {"cpp/attention", "cpp/simd", "ggml"},
    "cpp/attention/gpu": CORE | {"cpp/attention", "cuda", "cuda/hooks", "ggml"},
    "cpp/cache": CORE,
    "cpp/scheduler": CORE | {"cpp/cache"},
    "cpp/versions": {"ggml", "programs"},
    "cpp/schema": {"cpp/versions"},
    "cpp/llama/gpu": CORE | {"cpp/attention/gpu", "cpp/cache", "ggml"},
    "cpp/llama": CORE
    | {"cpp/llama/gpu", "cpp/versions", "cpp/attention", "cpp/matmul", "cpp/fused", "cpp/cache", "ggml", "llama.cpp"},
    "cpp/server": ABOVE_LLAMA | {"cpp/versions", "programs"},
    "cpp/server/hooks": {"cpp/server", "cpp/llama", "cpp/versions", "programs"},
    "cpp/engine": ABOVE_LLAMA,
    "cpp/variants": {"ggml", "system"},
    "cpp/bench": CORE | {"cpp/attention", "cpp/attention/gpu", "cpp/matmul", "cpp/simd", "ggml"},
}

# These files join two layers on purpose.
MAY_ALSO_INCLUDE = {
    "cpp/attention/create_backend.cpp": {"cpp/attention/cpu", "cpp/attention/gpu"},
    "cpp/engine/chat/images.cpp": {"programs"},
    **{f"cpp/engine/chat/{name}.cpp": {"cpp/versions", "programs"} for name in ("reply", "templates", "tool_choice")},
    "cpp/engine/sampling/constraints.cpp": {"cpp/schema", "programs"},
    "cpp/engine/json_input.h": {"programs"},
    **{f"cpp/llama/trial/{name}.cpp": {"cpp/attention/gpu"} for name in ("records", "trial")},
    **{f"cpp/llama/{name}.h": {"cpp/scheduler"} for name in ("drafts", "grammar_lookahead")},
    "cpp/server/echo/echo.cpp": {"cpp/server/hooks"},
    "cpp/server/flags.cpp": {"cpp/server/hooks", "cpp/schema"},
    "cpp/server/page/props.cpp": {"cpp/server/hooks"},
    "cpp/server/request_fields.cpp": {"cpp/server/hooks", "cpp/schema"},
    "cpp/versions/cell_index.h": {"cpp/llama"},
    "cpp/versions/decode.h": {"llama.cpp"},
    "cpp/versions/sparse.h": {"llama.cpp"},
    "ggml_paged/llama.h": {"llama.cpp"},
}

# These are searched, in order, for a name that is not found beside the including file or from the root.
INCLUDE_FOLDERS = {
    **{ROOT / folder: None for folder in ("cpp/llama/hooks", "cpp/server/hooks", "cuda/hooks", "cuda")},
    **{LLAMA_CPP / folder: "ggml" for folder in ("ggml/include", "ggml/src", "ggml/src/ggml-cpu")},
    **{LLAMA_CPP / folder: "llama.cpp" for folder in ("include", "src")},
    **{LLAMA_CPP / folder: "programs" for folder in ("common", "tools/server", "tools/mtmd")},
}
SYSTEM_HEADER = r"sys/.*|linux/.*|(unistd|fcntl|dirent|dlfcn|pthread|sched|signal|windows|aclapi|sddl)\.h"
TYPE_DEFINITION = r"^(?:struct|class|enum class) (?:GGML_PAGED_CLASS_API |alignas\(\w+\) )?([\w:]*\w)[^;<\n]*\{"

# A subpackage or module of the Python package may import those before it.
PYTHON_LAYERS = ["_errors", "_paths", "_progress", "_samples", "_patcher", "_server", "_verify_server"]
PYTHON_LAYERS += [
    "_bindings",
    "_models",
    "_tables",
    "_engine",
    "_batches",
    "__init__",
    "evaluation",
    "_bench",
    "cli",
    "__main__",
]


def sources(*folders):
    return [path for folder in folders for path in sorted((ROOT / folder).rglob("*")) if path.suffix in SUFFIXES]


def layer_of(path):
    name = Path(os.path.normpath(path)).relative_to(ROOT).as_posix()
    return max((layer for layer in MAY_INCLUDE if name.startswith(f"{layer}/")), key=len)


def layer_of_include(path, name):
    """Returns None for a header of the language, the compiler or CUDA."""
    for folder, theirs in {path.parent: None, ROOT: None, **INCLUDE_FOLDERS}.items():
        if (folder / name).is_file():
            return theirs or layer_of(folder / name)
    return "system" if re.fullmatch(SYSTEM_HEADER, name) else None


def forbidden_includes(path, text):
    layer = layer_of(path)
    allowed = {None, layer, *MAY_INCLUDE[layer], *MAY_ALSO_INCLUDE.get(path.relative_to(ROOT).as_posix(), ())}
    names = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE)
    return [name for name in names if layer_of_include(path, name) not in allowed]


def test_a_layer_includes_only_the_layers_below_it():
    found = {path: forbidden_includes(path, path.read_text("utf-8")) for path in sources("cpp", "cuda", "ggml_paged")}
    assert {layer_of(path) for path in found} == MAY_INCLUDE.keys()
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("file", "include"),
    [
        ("cpp/cache/pool.cpp", '"cpp/scheduler/planner.h"'),
        ("cpp/cache/pool.cpp", '"../scheduler/planner.h"'),
        ("cpp/cache/pool.cpp", "<ggml.h>"),
        ("cpp/cache/pool.cpp", "<unistd.h>"),
        ("cpp/scheduler/planner.cpp", "<ggml-paged-hooks.h>"),
        ("cpp/attention/api.cpp", '"gpu/backend.h"'),
        ("cpp/matmul/strategy.cpp", "<llama.h>"),
        ("cpp/llama/attach.cpp", '"ggml-paged-server.h"'),
        ("cpp/engine/engine.cpp", '"server-task.h"'),
    ],
)
def test_a_forbidden_include_is_found_however_it_is_written(file, include):
    assert forbidden_includes(ROOT / file, f"#include <vector>\n#include {include}\n") == [include[1:-1]]


def test_the_layers_have_no_cycle():
    assert set(graphlib.TopologicalSorter(MAY_INCLUDE).static_order()) >= MAY_INCLUDE.keys()


def test_the_cache_and_the_scheduler_do_not_reach_ggml_through_common():
    with_ggml = {
        path.relative_to(ROOT).as_posix()
        for path in sources("cpp/common")
        if "#include <ggml" in path.read_text("utf-8")
    }
    assert with_ggml
    texts = {path: path.read_text("utf-8") for path in sources("cpp/cache", "cpp/scheduler")}
    assert [path for path, text in texts.items() if any(name in text for name in with_ggml)] == []


def test_no_two_types_share_a_name():
    """A patched tree links all layers into one library, where the linker would mix up the two types' templates."""
    names = Counter()
    for path in sources("cpp", "cuda"):
        text = re.sub(
            r"^namespace \{$.*?^\} // namespace$", "", path.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL
        )
        namespace = re.search(r"^namespace (\S+) \{$", text, re.MULTILINE)
        if namespace and path.stem not in ("avx2", "avx512", "neon", "arrays"):  # Each of those stands in for another.
            found = re.findall(TYPE_DEFINITION, text, re.MULTILINE)
            names.update(f"{namespace[1]}::{name}" for name in set(found))
    assert names["ggml_paged::Pool"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_compiler_layer_uses_what_msvc_lacks():
    lacked = r"__builtin_|__attribute__|__asm__|__int128|__restrict__|_Pragma|\bssize_t\b|__PRETTY_FUNCTION__"
    found = {path.name for path in sources("cpp") if re.search(lacked, path.read_text("utf-8"))}
    assert found == {"compiler.h", "export.h", "gnu_vectors.h", "isa.cpp"}


def test_no_folder_is_crowded():
    files = sources("cpp", "cuda", "tests") + [p for top in ("python", "tests") for p in (ROOT / top).rglob("*.py")]
    assert {folder: n for folder, n in Counter(path.parent for path in files).items() if n > 22} == {}


def test_the_hook_headers_stay_thin():
    """They are compiled inside llama.cpp's own files, where our tests, sanitizers and linters do not reach."""
    headers = [path for path in sources("cpp", "cuda") if path.parent.name == "hooks"]
    assert 0 < sum(len(path.read_text("utf-8").splitlines()) for path in headers) <= 700


def python_imports():
    package = ROOT / "python" / "ggml_paged"
    imports = {}
    for path in package.rglob("*.py"):
        found = imports[path.relative_to(package)] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for alias in node.names:
                    choices = [base / f"{alias.name}.py", base / alias.name / "__init__.py", base / "__init__.py"]
                    found.add(next(filter(Path.exists, choices), base.with_suffix(".py")).relative_to(package))
    return imports


def test_no_python_modules_import_each_other():
    imports = python_imports()
    assert Path("_engine/engine.py") in imports[Path("__init__.py")]
    assert set(graphlib.TopologicalSorter(imports).static_order()) == imports.keys()


def test_a_python_subpackage_imports_only_those_below_it():
    def rank(path):
        return PYTHON_LAYERS.index(Path(path.parts[0]).stem)

    assert [(a, b) for a, imported in python_imports().items() for b in imported if rank(b) > rank(a)] == []
