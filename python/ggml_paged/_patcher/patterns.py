"""Builds the regular expressions that find the places of the hooks in C++ source."""


def function(name: str) -> str:
    """Matches a function definition up to its opening brace, with any initialiser list.

    A call does not match, because no brace follows its arguments.
    """
    parameters = r"\((?:[^(){};]|\([^(){};]*\))*\)"
    return rf"\b{name}\s*{parameters}\s*(?:const\s*|noexcept\s*)*(?::[^;{{}}]*)?\{{"


def block(keyword: str, condition: str) -> str:
    """Matches a whole `keyword (condition...) { ... }` statement that has no nested braces."""
    return rf"\b{keyword}\s*\(\s*{condition}[^{{}}]*\{{[^{{}}]*\}}"


def before(statement: str) -> str:
    """Matches the end of the line before the line that starts with `statement`."""
    return rf"(?=\n[ \t]*{statement})"


FIRST_INCLUDE = r'#\s*include\s*"[^"]+"'
