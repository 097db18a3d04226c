"""Downloads from Hugging Face, with errors that say what to do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .._errors import ModelError

_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


@contextmanager
def downloading(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # huggingface_hub passes on the errors of whichever HTTP library it uses.
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, GatedRepoError):
            page = "/".join(name.split("/")[:2])
            cause = f"it is gated: accept its terms at https://huggingface.co/{page}, and then {_LOG_IN}"
        elif isinstance(error, RepositoryNotFoundError):
            cause = f"there is no such repository: check its name, or if it is private, {_LOG_IN}"
        raise ModelError(f"cannot download the model {name} from Hugging Face: {cause}") from error


def download_files(name: str, patterns: Sequence[str]) -> Path:
    """Returns a folder with the repository's files that match the patterns."""
    from huggingface_hub import snapshot_download

    with downloading(name):
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
