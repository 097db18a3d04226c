"""Dependencies point one way. docs/architecture.md draws them."""

import ast
import graphlib
import re

from support import ROOT

# A folder may include from itself and from those before it.
FOLDERS = [
    "cpp/common",
    "cuda",
    "cpp/attention",
    "cpp/gpu",
    "cpp/op",
    "cpp/cache",
    "cpp/scheduler",
    "cpp/llama/exact",
    "cpp/llama",
    "cpp/llama/server",
    "cpp/llama/hooks",
    "cpp/engine",
    "cpp/bench",
]


def folder_of(path):
    return max((folder for folder in FOLDERS if path.startswith(f"{folder}/")), key=len)


def includes():
    for path in [*ROOT.glob("cpp/**/*"), *ROOT.glob("cuda/**/*")]:
        if path.suffix in (".h", ".cpp", ".cu"):
            for name in re.findall(r'#include ["<](.+)[">]', path.read_text(encoding="utf-8")):
                yield path.relative_to(ROOT).as_posix(), name


def test_a_folder_includes_only_those_below_it():
    ours = [(path, name) for path, name in includes() if name.startswith(("cpp/", "cuda/"))]
    assert len(ours) > 100
    assert [pair for pair in ours if FOLDERS.index(folder_of(pair[0])) < FOLDERS.index(folder_of(pair[1]))] == []


def test_the_cache_and_the_scheduler_know_neither_ggml_nor_the_op():
    foreign = r"ggml[.-]|llama|cuda/|cpp/(attention|gpu|op)/"
    theirs = [(path, name) for path, name in includes() if re.match("cpp/(cache|scheduler)/", path)]
    assert len(theirs) > 50
    assert [(path, name) for path, name in theirs if re.match(foreign, name)] == []


def test_no_python_modules_import_each_other():
    package = ROOT / "python" / "ggml_paged"
    imports = {}
    for path in package.rglob("*.py"):
        imports[path] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for alias in node.names:
                    choices = [base / f"{alias.name}.py", base / alias.name / "__init__.py", base / "__init__.py"]
                    imports[path].add(next(filter(lambda choice: choice.exists(), choices), base.with_suffix(".py")))
    assert package / "_engine.py" in imports[package / "__init__.py"]
    assert set(graphlib.TopologicalSorter(imports).static_order()) == imports.keys()
