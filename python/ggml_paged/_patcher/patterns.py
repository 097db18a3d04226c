"""Builds the regular expressions that find the places of the hooks in C++ source."""

import re


class Pattern(str):
    """A regular expression. `text` is the code that it stands for, which error messages show."""

    text: str

    def __new__(cls, regex: str, text: str) -> "Pattern":
        pattern = super().__new__(cls, regex)
        pattern.text = text
        return pattern


def text_of(pattern: str) -> str:
    return pattern.text if isinstance(pattern, Pattern) else pattern


def code(text: str) -> Pattern:
    """Matches `text` with any spacing. "..." stands for any code without a semicolon."""
    tokens = re.findall(r"\.\.\.|\w+|\S", text)
    parts = ["[^;]*?" if t == "..." else rf"\b{t}\b" if t.isidentifier() else re.escape(t) for t in tokens]
    return Pattern(r"\s*".join(parts), text)


def function(name: str, parameter: str = "") -> Pattern:
    """Matches a function definition up to its opening brace, with any initialiser list. It must take `parameter`.

    A call does not match, because no brace follows its arguments.
    """
    parameters = r"\((?:[^(){};]|\([^(){};]*\))*\)"
    takes = rf"(?=\([^{{}};]*\b{parameter}\s*[,)])" if parameter else ""
    return Pattern(rf"{code(name)}\s*{takes}{parameters}\s*(?:const\s*|noexcept\s*)*(?::[^;{{}}]*)?\{{", name)


def struct(name: str) -> Pattern:
    """Matches the definition of a struct or a class up to its opening brace."""
    return Pattern(rf"\b(?:struct|class)\s+{name}\s*(?::[^;{{}}]*)?\{{", name)


def route(name: str) -> Pattern:
    """Matches the head of the lambda that handles one of llama-server's routes."""
    return Pattern(rf"\b{name}\s*=\s*\[[^;{{}}]*\{{", name)


def block(head: str) -> Pattern:
    """Matches a whole statement that starts with the code `head` and has one pair of braces, such as an `if`."""
    return Pattern(rf"{code(head)}[^{{}}]*\{{[^{{}}]*\}}", f"{head}...")


def before(statement: str) -> Pattern:
    """Matches the end of the line before the line that starts with the pattern `statement`."""
    return Pattern(rf"(?=\n[ \t]*{statement})", text_of(statement))


FIRST_INCLUDE = code('#include "..."')
CELLS = struct("llama_kv_cells")
SERVER = struct("server_context_impl")
SERVER_CONTEXT = "tools/server/server-context.cpp"
