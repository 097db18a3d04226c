"""Lists the public interface, a fact a line. Run it to add the new facts to interface.txt; it removes none."""

import argparse
import inspect
import re
from pathlib import Path

import cffi

import ggml_paged
from ggml_paged._bindings.native import _declarations, ffi, lib
from ggml_paged._engine.options import Options
from ggml_paged._paths import native_path
from ggml_paged.cli import _parser

PINNED = Path(__file__).with_suffix(".txt")
ROOT = Path(__file__).parents[2]


def c_facts(declared, library):
    for name in dir(library):
        value = getattr(library, name)
        yield f"{name} = {value}" if isinstance(value, int) else f"{name}: {declared.typeof(value).cname}"
    for name in declared.list_types()[1]:
        for field, place in declared.typeof(f"struct {name}").fields or []:
            yield f"struct {name}.{field}: {place.type.cname} at {place.offset}"


def llama_facts():
    declared = cffi.FFI()
    declared.cdef(_declarations("common") + "struct llama_context_params { int llamas_own; };" + _declarations("llama"))
    facts = c_facts(declared, declared.dlopen(str(native_path("lib") / "libllama.so.paged")))
    return (fact for fact in facts if "llamas_own" not in fact)


def call_facts(name, function, by_keyword=False):
    yield name
    for place, parameter in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        placed = not by_keyword and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        yield f"{name}({parameter.replace(annotation=parameter.empty)}){f' at {place}' * placed}"


def python_facts():
    for name in ggml_paged.__all__:
        value = getattr(ggml_paged, name)
        if not inspect.isclass(value):
            yield from call_facts(name, value)
        elif issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
        else:
            fields = getattr(value, "__dataclass_fields__", None) or getattr(value, "_fields", ())
            yield from (f"{name}.{field}" for field in fields)
            if not fields or name == "Swap":  # the others are only ever returned
                yield from call_facts(name, value)
            for member, method in inspect.getmembers(value, lambda m: inspect.isfunction(m) or isinstance(m, property)):
                if not member.startswith("_"):
                    yield from call_facts(f"{name}.{member}", getattr(method, "fget", method))
    yield from call_facts("Engine's options", Options, by_keyword=True)


def command_facts(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from command_facts(f"{name} {command}", inner)
        elif action.dest != "help":
            for word in action.option_strings or [action.dest.upper()]:
                values = action.choices or ["" if action.nargs == 0 else "VALUE"]
                yield from (f"{name} {word} {value}".rstrip() for value in values)


def named_in(pattern, *globs):
    texts = (path.read_text(encoding="utf-8") for glob in globs for path in ROOT.glob(glob))
    return {name for text in texts for name in re.findall(pattern, text)}


def facts():
    flags = named_in(r'\{"(--[a-z-]+)"\}', "cpp/server/flags.cpp")
    variables = named_in(r'"(LLAMA_(?:ARG_)?KV_\w+|GGML_PAGED_\w+)"', "cpp/**/*.h", "cpp/**/*.cpp", "python/**/*.py")
    metrics = named_in(r'add\("(\w+)"', "cpp/server/metrics.cpp")
    return {
        *(f"C {fact}" for fact in (*c_facts(ffi, lib), *llama_facts())),
        *(f"Python {fact}" for fact in python_facts()),
        *command_facts("ggml-paged", _parser()),
        *(f"llama.cpp {flag}" for flag in flags),
        *(f"variable {name}" for name in variables),
        *(f"metric llamacpp:kv_paged_{name}" for name in metrics),
        *(f"CMake {name}" for name in named_in(r"option\((GGML_PAGED_\w+)", "CMakeLists.txt")),
    }


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted(pinned() | facts())), encoding="utf-8")
