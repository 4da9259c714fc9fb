"""Asks Hugging Face, again if the trouble may pass, and says why it did not supply a file."""

import errno
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub.errors import (
    HFValidationError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import are_progress_bars_disabled

from nebulajax.caches import remembered
from nebulajax.errors import ConfigError, one_line
from nebulajax.text.progress import LinesOfProgress, is_terminal

ResultT = TypeVar("ResultT")

RETRY_WAITS_S = (0.5, 1, 2, 4)

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
_BY_STATUS = {
    401: "check the name, and set a valid HF_TOKEN if the model is gated or private",
    403: "accept the model's terms on its page, and use an HF_TOKEN that may read it",
    404: "check the name",
    429: "wait, or set HF_TOKEN for a higher rate limit",
}
_LARGE_BYTES = 50_000_000
_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/(?P<name>[^/]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#@]+)(?:/(?P<file>[^?#@]+\.gguf))?)?"
    r"/?(?:[?#][^@]*)?(?P<pin>@.*)?"
)


class AbsentError(ConfigError):
    """The hub has the model, and answered 404 for the file."""


def without_host(name: str) -> str:
    """A model's page, a GGUF file's link or `hf.co/repo:tag`, as `repo:tag@revision`."""
    if not (found := _URL.fullmatch(name)):
        return name
    tag = f":{found['file']}" if found["file"] else ""
    revision = f"@{found['revision']}" if found["revision"] not in (None, "main") else ""
    return found["name"] + tag + (found["pin"] or revision)


def ask_hub(request: Callable[[], ResultT], *, retries: bool = True) -> ResultT:
    waits_s = list(RETRY_WAITS_S if retries else ())
    while True:
        try:
            return request()
        except ConfigError:
            raise
        except HFValidationError:
            raise ConfigError("there is no such folder; check the path") from None
        except Exception as error:  # The hub's HTTP client has its own, which vary by version.
            if not (waits_s and _may_pass(error)):
                raise _not_supplied(error) from None
        time.sleep(waits_s.pop(0))


def download(repo: str, name: str, revision: str | None) -> str:
    """Its path. A terminal gets the hub's own progress bar."""

    class DownloadLines(LinesOfProgress):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            doing = f"Downloading {name} of {repo}"
            if (nbytes := options.get("total") or 0) >= _LARGE_BYTES:
                print(f"{doing}, which has {nbytes / 1e9:.2f} GB.", file=sys.stderr)
            super().__init__(*arguments, **options | {"desc": doing})

    bar: Any = None if is_terminal() or are_progress_bars_disabled() else DownloadLines
    return huggingface_hub.hf_hub_download(repo, name, revision=revision, tqdm_class=bar)


def files_at(repo: str, commit: str, *, retries: bool) -> list[str]:
    """A commit never changes, so its list is kept, and a later start needs no network."""
    request = functools.partial(huggingface_hub.list_repo_files, repo, revision=commit)
    return remembered(("files", repo, commit), list[str], lambda: ask_hub(request, retries=retries))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The hub's client wraps what it met in its own errors."""
    while error:
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    responses = [getattr(cause, "response", None) for cause in _causes(error)]
    statuses = [getattr(response, "status_code", None) for response in responses]
    return next(filter(None, statuses), None)


def _disk_error_of(error: BaseException) -> int | None:
    """The downloader in Rust gives only the text."""
    text = " ".join(map(str, _causes(error)))
    return next((code for code in _DISK_ERRORS if os.strerror(code) in text), None)


def _may_pass(error: BaseException) -> bool:
    if huggingface_hub.constants.HF_HUB_OFFLINE or _disk_error_of(error):
        return False
    status = _status_of(error)
    return status is None or status in (408, 429) or status >= 500


def _not_supplied(error: BaseException) -> ConfigError:
    if code := _disk_error_of(error):
        return ConfigError(
            f"cannot write to {huggingface_hub.constants.HF_HUB_CACHE} ({os.strerror(code)}); "
            "mend that, or set HF_HOME to another folder"
        )
    if any(isinstance(cause, RevisionNotFoundError) for cause in _causes(error)):
        return ConfigError(
            "Hugging Face has no such revision of it; check the branch, tag or commit"
        )
    if any(isinstance(cause, RemoteEntryNotFoundError) for cause in _causes(error)):
        return AbsentError("Hugging Face has no such file of it; check the name")
    if (status := _status_of(error)) in _BY_STATUS:
        return ConfigError(
            f"it is no folder, and Hugging Face answered {status}; {_BY_STATUS[status]}"
        )
    if status:
        return ConfigError(f"Hugging Face kept answering {status}; try again later")
    return ConfigError(
        f"it is no folder, and Hugging Face did not supply it ({type(error).__name__}: "
        f"{one_line(error)}); check the name and the connection"
    )
