"""Reads bodies within a deadline and a bound on all together, and prepares each in a thread."""

import asyncio
import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import TypeVar

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from nebulajax.engine.fields import STRUCTURES
from nebulajax.errors import NebulaError
from nebulajax.server.http.gate import client_for

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 128 << 20
BODY_SILENCE_S = 20
BODY_S = 300

# The threads for bodies up to each size. Those with a grammar have as many again, so that neither
# a large body nor a slow grammar keeps a plain request waiting.
_THREADS = {64 << 10: 12, 1 << 20: 4, MAX_BODY_BYTES: 1}
_GRAMMARS_A_CLIENT = 2  # At once.
_CONSTRAINING = (*STRUCTURES, "response_format", "structured_outputs", "tool_choice")
_CONSTRAINING += ("text", "output_config")  # In the other APIs.
_Constraints = msgspec.defstruct("_Constraints", [(n, msgspec.Raw, None) for n in _CONSTRAINING])

_ResultT = TypeVar("_ResultT")


@dataclasses.dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    chunks: list[bytes] = dataclasses.field(default_factory=list)
    size: int = 0
    is_evicted: bool = False


class Uploads:
    """For one event loop."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._waiting: set[_Upload] = set()  # For more bytes, or for a thread.
        self._turns = {
            (size, is_constrained): asyncio.Semaphore(threads)
            for size, threads in _THREADS.items()
            for is_constrained in (False, True)
        }
        self._clients_turns = weakref.WeakValueDictionary[tuple[str, int], asyncio.Semaphore]()

    async def prepare(
        self,
        request: Request,
        work: Callable[[bytes], _ResultT],
        on_arrival: Callable[[], object] = bool,
    ) -> _ResultT:
        """`on_arrival` may refuse it before it waits for a thread."""
        _check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload(asyncio.timeout(BODY_SILENCE_S))
        async with contextlib.AsyncExitStack() as held:
            held.callback(self._forget, upload)
            await self._wait(request, upload, on_arrival, held)
            return await run_in_threadpool(_leaving_nothing, work, upload.chunks.pop())

    async def _wait(
        self,
        request: Request,
        upload: _Upload,
        on_arrival: Callable[[], object],
        held: contextlib.AsyncExitStack,
    ) -> None:
        now = asyncio.get_running_loop().time
        last_s = now() + BODY_S
        try:
            async with upload.deadline:
                self._waiting.add(upload)
                async for chunk in request.stream():
                    self._add(upload, chunk)
                    upload.deadline.reschedule(min(now() + BODY_SILENCE_S, last_s))
                upload.deadline.reschedule(None)
                on_arrival()
                upload.chunks = [b"".join(upload.chunks)]
                size = next(size for size in _THREADS if upload.size <= size)
                has_waited = False
                for turn in self._turns_for(request, size, upload.chunks[0]):
                    has_waited |= turn.locked()
                    await held.enter_async_context(turn)
                if has_waited and await request.is_disconnected():
                    raise ClientDisconnect
                if upload.is_evicted:  # Just as its turn came.
                    raise TimeoutError
        except TimeoutError:
            if upload.is_evicted:
                message = f"The server holds {MAX_HELD_BYTES >> 20} MiB of bodies; try again."
                raise HTTPException(503, message) from None
            message = f"The body paused for {BODY_SILENCE_S} s, or took over {BODY_S} s."
            raise HTTPException(408, message, {"Connection": "close"}) from None
        finally:
            self._waiting.discard(upload)

    def _turns_for(self, request: Request, size: int, raw: bytes) -> list[asyncio.Semaphore]:
        """A client first waits behind its own grammars, so another's has few to wait for."""
        if not _is_constrained(raw):
            return [self._turns[size, False]]
        key = (client_for(request).name, size)
        fresh = asyncio.Semaphore(_GRAMMARS_A_CLIENT)
        return [self._clients_turns.setdefault(key, fresh), self._turns[size, True]]

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        """Past the bound the largest body gives way, so stalled uploads shut nobody out."""
        if not upload.is_evicted:
            upload.chunks.append(chunk)
            upload.size = upload.size + len(chunk)
            self.held_bytes = self.held_bytes + len(chunk)
            _check_size(upload.size)
        while self.held_bytes > MAX_HELD_BYTES and self._waiting:
            self._waiting.remove(largest := max(self._waiting, key=lambda each: each.size))
            largest.is_evicted = True
            self._forget(largest)
            if not largest.deadline.expired():
                largest.deadline.reschedule(0)
        if upload.is_evicted:
            raise TimeoutError

    def _forget(self, upload: _Upload) -> None:
        self.held_bytes -= upload.size
        upload.chunks = []
        upload.size = 0


def _leaving_nothing(work: Callable[[bytes], _ResultT], raw: bytes) -> _ResultT:
    """A refusal's frames would keep all that was decoded alive, beside the next body."""
    try:
        return work(raw)
    except (NebulaError, HTTPException) as error:
        error.__context__ = None
        raise error.with_traceback(None)  # noqa: B904


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is above {MAX_BODY_BYTES >> 20} MiB; split it.")


def _is_constrained(raw: bytes) -> bool:
    """It skips over the rest, and builds none of it."""
    try:
        found = msgspec.json.decode(raw, type=_Constraints)
    except (ValueError, RecursionError):
        return True
    free = (b"null", b'"auto"', b'"none"')
    return any(each and bytes(each) not in free for each in msgspec.structs.astuple(found))
