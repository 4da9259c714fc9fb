"""Says why Hugging Face did not supply a file."""

import contextlib
import errno
import os
from collections.abc import Iterator

import huggingface_hub
from huggingface_hub.errors import (
    HFValidationError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars

from nebulajax.errors import ConfigError, one_line
from nebulajax.text.progress import is_terminal

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
_BY_STATUS = {
    401: "check the name, and set a valid HF_TOKEN if the model is gated or private",
    403: "accept the model's terms on its page, and use an HF_TOKEN that may read it",
    404: "check the name",
    429: "wait, or set HF_TOKEN for a higher rate limit",
}


@contextlib.contextmanager
def asking_hub() -> Iterator[None]:
    if not is_terminal():
        disable_progress_bars()
    try:
        yield
    except ConfigError:
        raise
    except HFValidationError:
        raise ConfigError("there is no such folder; check the path") from None
    except Exception as error:  # The hub's HTTP client has its own, which vary by version.
        raise ConfigError(_why_not_supplied(error)) from None


def _why_not_supplied(error: BaseException) -> str:
    """The hub's client wraps what it met in its own errors."""
    cause: BaseException | None = error
    while cause:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        # Its downloader in Rust gives only the text.
        codes = [code for code in _DISK_ERRORS if os.strerror(code) in str(cause)]
        if codes:
            return (
                f"cannot write to {huggingface_hub.constants.HF_HUB_CACHE} "
                f"({os.strerror(codes[0])}); mend that, or set HF_HOME to another folder"
            )
        if isinstance(cause, RevisionNotFoundError):
            return "Hugging Face has no such revision of it; check the branch, tag or commit"
        if isinstance(cause, RemoteEntryNotFoundError) and "config.json" in str(cause):
            return "it has no config.json; if it holds GGUF files, add one's type, as in :Q4_K_M"
        if status in _BY_STATUS:
            return f"it is no folder, and Hugging Face answered {status}; {_BY_STATUS[status]}"
        cause = cause.__cause__
    return (
        f"it is no folder, and Hugging Face did not supply it ({type(error).__name__}: "
        f"{one_line(error)}); check the name and the connection"
    )
