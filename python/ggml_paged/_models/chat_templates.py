"""Finds a checkpoint's chat templates where transformers does."""

import re
from collections.abc import Collection
from pathlib import Path

from .._errors import ModelError
from .config import Json

FILES = ("chat_template.jinja", "additional_chat_templates/*.jinja")


def read_chat_templates(folder: Path, settings: Json) -> dict[str, str]:
    """Returns the templates by name. Those in tokenizer_config.json count only if no file holds a template."""
    paths = {path.stem: path for path in sorted(folder.glob(FILES[1]))}
    if (folder / FILES[0]).exists():
        paths.setdefault("default", folder / FILES[0])
    in_files = {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
    given = in_files or settings.get("chat_template")
    if isinstance(given, str):
        given = {"default": given}
    elif isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    templates: dict[str, str] = {name: text for name, text in dict(given or {}).items() if text}
    if templates and "default" not in templates:
        raise ModelError(f"none of its chat templates ({', '.join(templates)}) is the default")
    return templates


def require_known_tokens(templates: dict[str, str], named: Collection[str]) -> None:
    """Refuses a template that uses a special token which only one of transformers and llama.cpp would define for it.

    transformers defines the `named` tokens, and llama.cpp always defines just bos_token and eos_token.
    """
    for name in sorted(set(named) ^ {"bos_token", "eos_token"}):
        use, definition = rf"(?<![\w.]){re.escape(name)}\b", rf"\bset\s+{re.escape(name)}\s*="
        if any(re.search(use, text) and not re.search(definition, text) for text in templates.values()):
            problem = "llama.cpp does not give to templates" if name in named else "its tokenizer lacks"
            raise ModelError(f"its chat template uses {name}, which {problem}")
