"""Gets an image's bytes from what a request names, as far as the engine's options allow that."""

import base64
import os
import time
import urllib.parse
import urllib.request
from collections.abc import Collection
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from PIL import Image

from nebulajax.errors import ConfigError, RequestError, one_line
from nebulajax.images.files import MAX_IMAGE_BYTES, as_file, media_type_of

FETCH_S = 10  # For all of a prompt's images.
MAX_REDIRECTS = 5


class ImageSources:
    def __init__(self, domains: Collection[str] = (), folder: str | None = None) -> None:
        self._domains = {domain.strip().lower() for domain in domains}
        self._folder = Path(folder).expanduser().resolve() if folder else None
        for domain in self._domains:
            if "/" in domain or "*" in domain:
                raise ConfigError(f"allowed_media_domains takes host names, not {domain!r}.")
        if self._folder and not self._folder.is_dir():
            raise ConfigError(f"allowed_local_media_path must be a folder, and {folder} is none.")

    def read_all(self, sources: Collection[Any]) -> list[bytes]:
        """A string is a URL. A program may also give a `Path`, bytes, an array or a PIL image."""
        deadline_s = time.monotonic() + FETCH_S
        return [self._read(source, deadline_s) for source in sources]

    def _read(self, source: Any, deadline_s: float) -> bytes:
        if isinstance(source, str):
            return self._read_url(source.strip(), deadline_s)
        if isinstance(source, os.PathLike):
            return read_file(Path(source))
        if isinstance(source, np.ndarray):
            source = _from_array(source)
        if isinstance(source, Image.Image):
            return as_file(source)
        if isinstance(source, bytes):
            return _within_limit(source)
        raise _refusal(f"An image must be a URL, a Path, bytes or a PIL image, not {source!r:.40}.")

    def _read_url(self, url: str, deadline_s: float) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return _within_limit(_decode_data_url(url))
        if scheme == "file":
            return self._read_allowed_file(url)
        if scheme not in ("http", "https"):
            raise _refusal(
                "An image's URL must begin with data:, https:, http: or file:. In the library, "
                "name a file by a pathlib.Path."
            )
        try:
            return self._fetch(httpx.URL(url), deadline_s)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            reason = one_line(error) or type(error).__name__
            raise _refusal(f"Cannot fetch the image ({reason}).") from None

    def _read_allowed_file(self, url: str) -> bytes:
        """A file outside the folder gets one answer, whether or not it exists."""
        refusal = _refusal("That file is in no allowed_local_media_path; send a data URL.")
        try:
            parts = urllib.parse.urlsplit(url)
            path = Path(urllib.request.url2pathname(parts.path)).resolve()
        except (OSError, ValueError, RuntimeError):
            raise refusal from None
        is_local = parts.netloc in ("", "localhost")
        if not (self._folder and is_local and path.is_relative_to(self._folder)):
            raise refusal
        return read_file(path)

    def _fetch(self, url: httpx.URL, deadline_s: float) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            port = url.port or (443 if url.scheme == "https" else 80)
            if {url.host, f"{url.host}:{port}"}.isdisjoint(self._domains):
                raise _refusal(
                    f"{url.host:.100} is not among allowed_media_domains; send a data URL."
                )
            headers = {"Accept-Encoding": "identity"}
            with httpx.stream("GET", url, headers=headers, timeout=_left_s(deadline_s)) as reply:
                if reply.next_request:
                    url = reply.next_request.url
                    continue
                if not reply.is_success:
                    raise _refusal(f"Cannot fetch the image: {url.host} said {reply.status_code}.")
                content = bytearray()
                for piece in reply.iter_raw():
                    content += piece
                    _within_limit(content)
                    _left_s(deadline_s)
                return bytes(content)
        raise _refusal(f"The image's URL is redirected more than {MAX_REDIRECTS} times.")


def read_file(path: Path) -> bytes:
    try:
        if not (path := path.expanduser()).is_file():  # A pipe or a device might never end.
            raise _refusal(f"There is no file {path}.")
        with path.open("rb") as file:
            return _within_limit(file.read(MAX_IMAGE_BYTES + 1))
    except OSError as error:
        raise _refusal(f"Cannot read {path} ({error.strerror}).") from None


def as_data_url(content: bytes) -> str:
    return f"data:{media_type_of(content)};base64,{base64.b64encode(content).decode()}"


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise _refusal(
            "An image's array must be uint8, of height by width by 3 or 4 channels or none, not "
            f"{array.dtype} of shape {array.shape}."
        )
    return Image.fromarray(array)


def _decode_data_url(url: str) -> bytes:
    """The file's own content decides its format, since clients often name a wrong one."""
    head, _, data = url.partition(",")
    try:
        raw = urllib.parse.unquote_to_bytes(data)
        if not head.lower().endswith(";base64"):
            return raw
        letters = b"".join(raw.split()).rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        raise _refusal("The image's data URL is not valid base64.") from None


def _within_limit(content: Any) -> Any:
    if len(content) > MAX_IMAGE_BYTES:
        raise _refusal(f"The image is above {MAX_IMAGE_BYTES >> 20} MiB; shrink it.")
    return content


def _left_s(deadline_s: float) -> float:
    if (left_s := deadline_s - time.monotonic()) <= 0:
        raise _refusal(f"The images took over {FETCH_S} s to fetch; send them as data URLs.")
    return left_s


def _refusal(message: str) -> RequestError:
    return RequestError(message, "image")
