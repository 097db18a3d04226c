"""The package's exceptions. A call that raises any of them has changed nothing."""


class Error(RuntimeError):
    """The base class of this package's exceptions.

    If the engine refused one prompt of a call, or failed on it, `prompt_index` says which. Otherwise it is None.
    """

    prompt_index: int | None = None


class InvalidArgumentError(Error, ValueError):
    """An argument is of the wrong shape, type or range."""


class TooLargeError(InvalidArgumentError):
    """The request or input can never fit, however many blocks are freed."""


class PoolFullError(Error):
    """The tokens do not fit the pool now, but may once blocks are freed."""


class NotFoundError(Error, LookupError):
    """There is no such sequence or request."""


class UnsupportedError(Error):
    """This build, machine or model cannot do what was asked."""


class ModelError(Error):
    """The model is missing or damaged, or cannot be converted or run."""


def with_prompt_index(error: Error, index: int) -> Error:
    named = type(error)(f"prompt {index}: {error}")
    named.prompt_index = index
    return named
