"""The prompts that `demo` and `verify` run."""

from importlib.resources import files

from .chat import render


def questions() -> list[str]:
    return (files(__package__) / "questions.txt").read_text(encoding="utf-8").splitlines()


def as_chat(question: str, template: str | None) -> str:
    """Renders the question as the first message of a chat. The start token is left out, because tokenizing adds it."""
    return question if template is None else render(template, [{"role": "user", "content": question}])
