"""The prompts that `demo` and `verify` run."""

from importlib.resources import files

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ._errors import ModelError


def questions() -> list[str]:
    return (files(__package__) / "questions.txt").read_text(encoding="utf-8").splitlines()


def as_chat(question: str, template: str | None) -> str:
    """The question as the first turn of a chat. The start token is left out, because tokenizing adds it."""
    if template is None:
        return question
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    try:
        return environment.from_string(template).render(
            messages=[{"role": "user", "content": question}], add_generation_prompt=True, bos_token="", eos_token=""
        )
    except TemplateError as error:
        raise ModelError(f"cannot apply the model's chat template: {error}") from error
