"""Finds a hook's place by the structure of the code around it."""

import re
from dataclasses import dataclass

_COMMENT = r"//[^\n]*|/\*.*?\*/"
_LITERAL = r"""R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
_COMMENT_OR_LITERAL = re.compile(f"{_COMMENT}|{_LITERAL}", re.DOTALL)
_CMAKE_COMMENT = re.compile(r"#\[\[.*?\]\]|#[^\n]*", re.DOTALL)


class PatchError(Exception):
    """The tree cannot be changed as asked, and has been left as it was."""


@dataclass(frozen=True)
class Hook:
    """One line of `code` that the patch adds to `file`.

    within: each pattern matches the head of exactly one class or function, up to its opening brace. Each is sought
        inside the body that the previous pattern found.
    after: these patterns are then sought in that body, each from the end of the previous match. The code goes after the
        line where the last match ends.
    only_if: a file in which this pattern matches nothing does not need the hook.
    instead: the hooks for a tree that lacks this one's place, but has all of theirs.
    """

    name: str
    file: str
    code: str
    within: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    only_if: str = ""
    instead: tuple["Hook", ...] = ()


def _blank(found: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", found[0])


def _readable(pattern: str) -> str:
    """Returns roughly the code that a pattern matches."""
    text = re.sub(r"^\(\?=\\n\[ \\t\]\*(.*)\)$", r"\1", pattern)
    text = re.sub(r"\[\^.*?\][*+]|\\w\+|\.\*", "...", text)
    return re.sub(r"\\s\*|\\b|\\", "", text.replace(r"\s+", " "))


class Source:
    """A file's text with its comments blanked out, so that no pattern can match inside a comment."""

    def __init__(self, name: str, text: str) -> None:
        if name.endswith("CMakeLists.txt"):
            self._code = self._structure = _CMAKE_COMMENT.sub(_blank, text)
        else:
            self._code = _COMMENT_OR_LITERAL.sub(lambda found: _blank(found) if found[0][0] == "/" else found[0], text)
            self._structure = _COMMENT_OR_LITERAL.sub(_blank, text)

    def needs(self, hook: Hook) -> bool:
        return re.search(hook.only_if, self._code) is not None

    def place_of(self, hook: Hook) -> int:
        """Returns the offset of the line before which the hook goes. Raises PatchError if there is no such place."""

        def missing(reason: str) -> PatchError:
            return PatchError(f"no place for the hook '{hook.name}' in {hook.file}: {reason}")

        start, end = 0, len(self._code)
        for pattern in hook.within:
            heads = list(re.compile(pattern).finditer(self._structure, start, end))
            if len(heads) != 1:
                name = re.split(r"\s*[({=]|:\.", _readable(pattern))[0]
                raise missing(f"{len(heads) or 'no'} definitions match `{name}`")
            start = heads[0].end()
            end = self._end_of_body(start)
        for pattern in hook.after:
            found = re.compile(pattern).search(self._code, start, end)
            if found is None:
                raise missing(f"nothing there matches `{_readable(pattern)}`")
            start = found.end()
        line_end = self._code.find("\n", start)
        if line_end < 0 or self._code[start:line_end].strip():
            line = self._code.count("\n", 0, start) + 1
            raise missing(f"it goes in the middle of line {line}, which must be broken there")
        return line_end + 1

    def _end_of_body(self, start: int) -> int:
        depth = 1
        for brace in re.compile(r"[{}]").finditer(self._structure, start):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return brace.start()
        return len(self._structure)
