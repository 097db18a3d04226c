"""Patterns for C++, from which the hooks' places are made."""


def function(name: str) -> str:
    """A definition's head, initialisers and all. No call matches, because its arguments are followed by no brace."""
    parameters = r"\((?:[^(){};]|\([^(){};]*\))*\)"
    return rf"\b{name}\s*{parameters}\s*(?:const\s*|noexcept\s*)*(?::[^;{{}}]*)?\{{"


def block(keyword: str, condition: str) -> str:
    return rf"\b{keyword}\s*\(\s*{condition}[^{{}}]*\{{[^{{}}]*\}}"


def before(statement: str) -> str:
    return rf"(?=\n[ \t]*{statement})"


FIRST_INCLUDE = r'#\s*include\s*"[^"]+"'
