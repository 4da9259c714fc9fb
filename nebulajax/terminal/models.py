"""The model that a chat talks with. Here or on a server, it streams OpenAI's chunks."""

import contextlib
import json
from collections.abc import AsyncGenerator, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import httpx

from nebulajax.errors import ConfigError, EngineError, RequestError, one_line

if TYPE_CHECKING:
    from nebulajax.server.service import Service

Json = dict[str, Any]

_TIMEOUT = httpx.Timeout(10, read=None)  # A long prompt may take minutes to read.


class ChatModel(Protocol):
    name: str

    def chunks(self, fields: Json) -> AsyncGenerator[Json, None]:
        """Of a streamed chat completion. Closing it cancels the request."""


class LocalModel:
    """An engine in this process, which answers as its server would. It opens no port."""

    def __init__(self, service: "Service") -> None:
        self._service = service
        self.name = service.names[0]

    async def chunks(self, fields: Json) -> AsyncGenerator[Json, None]:
        _, stream, reply, _ = self._service.prepare_chat(fields)
        async with contextlib.aclosing(stream.__aiter__()) as deltas:
            async for delta in deltas:
                if chunk := reply.add(delta):
                    yield chunk


class RemoteModel:
    """Any server with OpenAI's API. With no `name`, it is the first model that the server lists."""

    def __init__(self, url: str, api_key: str | None, name: str | None) -> None:
        url = url if "://" in url else f"http://{url}"
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
        with self._explained():
            listing = httpx.get(f"{self._url}/models", headers=self._headers, timeout=10)
            _check(listing)
            self.name = name or listing.json()["data"][0]["id"]

    async def chunks(self, fields: Json) -> AsyncGenerator[Json, None]:
        body = json.dumps(fields | {"model": self.name})
        headers = self._headers | {b"Content-Type": b"application/json"}
        with self._explained():
            async with (
                httpx.AsyncClient(headers=headers, timeout=_TIMEOUT) as client,
                client.stream("POST", f"{self._url}/chat/completions", content=body) as response,
            ):
                if not response.is_success:
                    await response.aread()
                    _check(response)
                async for data in _events_of(response):
                    if data == b"[DONE]":
                        return
                    if "error" in (chunk := json.loads(data)):
                        raise EngineError(chunk["error"]["message"])
                    yield chunk
        raise EngineError("The connection ended in the middle of the reply.")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EngineError(
                f"No answer came from {self._url} ({one_line(error) or type(error).__name__}); "
                "check --url, and that its server is running."
            ) from None
        except (json.JSONDecodeError, LookupError, TypeError):
            raise ConfigError(f"{self._url} does not answer as OpenAI's API does.") from None


async def _events_of(response: httpx.Response) -> AsyncGenerator[bytes, None]:
    """httpx's own lines would also end at U+2028, which JSON leaves as it is."""
    unfinished = b""
    async for received in response.aiter_bytes():
        *lines, unfinished = (unfinished + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line.removeprefix(b"data:").strip()


def _check(response: httpx.Response) -> None:
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise ConfigError("The server wants a valid key; pass --api_key, or set NEBULAJAX_API_KEY.")
    if not response.is_success:
        message = f"{response.url} answered {response.status_code}; check --url."
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = response.json()["error"]["message"]
        raise RequestError(message)
