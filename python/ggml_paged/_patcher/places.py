"""Finds a hook's place by the structure of the code around it."""

import re
from dataclasses import dataclass

from .patterns import text_of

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
    instead: hooks for older trees. If this hook has no place and each of them has one, they are added in its stead.
    includes: the name of a hook for the same place, whose code this one has too. That hook is then left out.
    """

    name: str
    file: str
    code: str
    within: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    only_if: str = ""
    instead: tuple["Hook", ...] = ()
    includes: str = ""


def _blank(found: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", found[0])


class Source:
    """A file's text, and the hooks to add to it. No pattern matches inside a comment."""

    def __init__(self, name: str, text: str) -> None:
        self._text = text
        self._additions: list[tuple[int, str]] = []
        self._mark = "# ggml-paged" if name.endswith("CMakeLists.txt") else "// ggml-paged"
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
                raise missing(f"{len(heads) or 'no'} definitions match `{text_of(pattern)}`")
            start = heads[0].end()
            end = self._end_of_body(start)
        for pattern in hook.after:
            found = re.compile(pattern).search(self._code, start, end)
            if found is None:
                raise missing(f"nothing there matches `{text_of(pattern)}`")
            start = found.end()
        line_end = self._code.find("\n", start)
        if line_end < 0 or self._code[start:line_end].strip():
            line = self._code.count("\n", 0, start) + 1
            raise missing(f"it goes in the middle of line {line}, which must be broken there")
        return line_end + 1

    def add(self, place: int, code: str) -> None:
        self._additions.append((place, code))

    def with_hooks(self) -> str:
        """Returns the text with each hook on a line of its own, which ends in the comment that marks it as ours."""
        text = self._text
        for place, code in sorted(self._additions, reverse=True):
            line_end = "\r\n" if text.endswith("\r\n", 0, place) else "\n"
            text = f"{text[:place]}{code} {self._mark}{line_end}{text[place:]}"
        return text

    def _end_of_body(self, start: int) -> int:
        depth = 1
        for brace in re.compile(r"[{}]").finditer(self._structure, start):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return brace.start()
        return len(self._structure)
