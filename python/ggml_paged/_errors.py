"""The exceptions. A call that raises one has changed nothing."""


class Error(RuntimeError):
    """The base of them all."""

    prompt_index: int | None = None  # set if Engine.generate refused one of its prompts, or failed on it


class InvalidArgumentError(Error, ValueError):
    """An argument is of the wrong shape, type or range."""


class TooLargeError(InvalidArgumentError):
    """The request can never fit."""


class PoolFullError(Error):
    """The tokens do not fit now, but may once blocks are freed."""


class NotFoundError(Error, LookupError):
    """There is no such sequence or request."""


class UnsupportedError(Error):
    """This build, machine or model cannot do that."""


class ModelError(Error):
    """The model is missing, damaged or of no use here."""


def naming_prompt(error: Error, index: int) -> Error:
    named = type(error)(f"prompt {index}: {error}")
    named.prompt_index = index
    return named
