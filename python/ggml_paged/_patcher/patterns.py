"""Builds the regular expressions that find the places of the hooks in C++ source."""


def function(name: str, parameter: str = "") -> str:
    """Matches a function definition up to its opening brace, with any initialiser list. It must take `parameter`.

    A call does not match, because no brace follows its arguments.
    """
    parameters = r"\((?:[^(){};]|\([^(){};]*\))*\)"
    takes = rf"(?=\([^{{}};]*\b{parameter}\s*[,)])" if parameter else ""
    return rf"\b{name}\s*{takes}{parameters}\s*(?:const\s*|noexcept\s*)*(?::[^;{{}}]*)?\{{"


def struct(name: str) -> str:
    return rf"\bstruct\s+{name}\s*(?::[^;{{}}]*)?\{{"


def route(name: str) -> str:
    """Matches the head of the lambda that handles one of llama-server's routes."""
    return rf"\b{name}\s*=\s*\[[^;{{}}]*\{{"


def block(keyword: str, condition: str) -> str:
    """Matches a whole `keyword (condition...) { ... }` statement that has no nested braces."""
    return rf"\b{keyword}\s*\(\s*{condition}[^{{}}]*\{{[^{{}}]*\}}"


def before(statement: str) -> str:
    """Matches the end of the line before the line that starts with `statement`."""
    return rf"(?=\n[ \t]*{statement})"


FIRST_INCLUDE = r'#\s*include\s*"[^"]+"'
CELLS = r"\bclass\s+llama_kv_cells\s*\{"
SERVER = struct("server_context_impl")
SERVER_CONTEXT = "tools/server/server-context.cpp"
