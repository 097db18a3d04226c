"""Makes seeded chats of the kinds that one person sends, from the text of Python's standard library."""

import ast
import http
import random
import re
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

from . import Figures

_TEXT = {"type": "string", "maxLength": 80}
_FIELDS = {
    "function_name": _TEXT,
    "short_summary": _TEXT,
    "number_of_parameters": {"type": "integer"},
    "first_parameter": _TEXT,
    "returned_value": _TEXT,
    "raises_an_exception": {"type": "boolean"},
    "has_side_effects": {"type": "boolean"},
    "difficulty_level": {"enum": ["beginner", "intermediate", "advanced"]},
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}

_OPEN_QUESTIONS = (
    "Why do some cities grow while others shrink?",
    "What should I think about before I adopt a dog?",
    "How did the printing press change Europe?",
    "What makes a good teacher?",
    "Why is it so hard to predict the weather?",
    "How can a beginner get better at cooking?",
    "What would happen if the Moon disappeared?",
    "Is it better to rent a home or to buy one?",
    "Why do people enjoy sad music?",
    "How does a language change over the centuries?",
    "What can we learn from the fall of Rome?",
    "How would you plan a week of walking in the mountains?",
)


def _ask(text: str, **fields: object) -> Figures:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 256, **fields}


def _functions(draw: random.Random, suits: Callable[[ast.FunctionDef], bool]) -> Iterator[tuple[ast.FunctionDef, str]]:
    """Yields a function that has parameters, with its source, from one module after another."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for path in draw.sample(paths, len(paths)):
        source = path.read_text(encoding="utf-8")
        nodes = ast.parse(source).body
        if functions := [
            node for node in nodes if isinstance(node, ast.FunctionDef) and node.args.args and suits(node)
        ]:
            function = draw.choice(functions)
            yield function, ast.get_source_segment(source, function) or ""


def _edits(draw: random.Random) -> Iterator[Figures]:
    for function, source in _functions(draw, lambda node: 15 <= (node.end_lineno or 0) - node.lineno + 1 <= 40):
        old = draw.choice([function.name, *(argument.arg for argument in function.args.args)])
        yield _ask(f"```python\n{source}\n```\n\nRename `{old}` to `new_{old}`. Reply with the whole function.")


def _extracts(draw: random.Random) -> Iterator[Figures]:
    for name in draw.sample(sorted(topics), len(topics)):
        paragraphs = [" ".join(text.split()) for text in topics[name][:2000].split("\n\n")[:-1]]
        if prose := [text for text in paragraphs if len(text) > 200 and re.match(r"[A-Z][a-z]* [a-z]", text)]:
            page, start = "\n\n".join(paragraphs), textwrap.shorten(draw.choice(prose), 30, placeholder="")
            yield _ask(f'{page}\n\nWhat does the paragraph that begins with "{start}" say? Quote it word for word.')
            statuses = draw.sample([status for status in http.HTTPStatus if status.description], 8)
            lines = "\n".join(f"{status.value} {status.phrase}: {status.description}" for status in statuses)
            yield _ask(f"{lines}\n\nTurn each line into a JSON record with the keys code, name and meaning.")


def _descriptions(draw: random.Random) -> Iterator[Figures]:
    for function, _ in _functions(draw, lambda node: 150 <= len(ast.get_docstring(node) or "") <= 500):
        text = f"{function.name}({ast.unparse(function.args)})\n\n{ast.get_docstring(function)}"
        response_format = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        yield _ask(f"{text}\n\nDescribe this function in JSON.", response_format=response_format)


def _questions(draw: random.Random) -> Iterator[Figures]:
    return map(_ask, draw.sample(_OPEN_QUESTIONS, len(_OPEN_QUESTIONS)))


KINDS = {"edit": _edits, "extract": _extracts, "json": _descriptions, "chat": _questions}


def chats(kind: str, seed: int, count: int) -> list[Figures]:
    """Returns the bodies of `count` different requests to the chat route."""
    bodies = KINDS[kind](random.Random(seed))
    return [next(bodies) for _ in range(count)]
