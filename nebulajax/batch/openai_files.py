"""OpenAI's batch files. Each line goes through the server's own routes, with no socket between."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any, BinaryIO, Literal

import httpx
import msgspec

from nebulajax.batch import results
from nebulajax.batch.answering import keep_busy
from nebulajax.batch.run_settings import RunSettings
from nebulajax.engine.llm import InternalLLM
from nebulajax.errors import ConfigError, EngineError
from nebulajax.models.loading.fingerprints import digest_of
from nebulajax.text.progress import progress

FILE_VERSION = 1


class _Asked(msgspec.Struct):
    custom_id: str
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses"]
    body: dict[str, Any]
    method: Literal["POST"] = "POST"

    @property
    def id(self) -> str:
        """It tells whether a stored result answers this very request."""
        digest = hashlib.blake2b(msgspec.json.encode(self, order="sorted"), digest_size=12)
        return f"batch_req_{digest.hexdigest()}"


class _Answered(msgspec.Struct):
    version: Literal[1]
    id: str
    error: Any
    run: dict[str, Any] | None = None  # As in `RunSettings`. Earlier releases wrote none.


def _requests(path: Path) -> Iterator[_Asked]:
    number = 0
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, 1):  # noqa: B007
                if text := line.strip("\ufeff\x1a \t\n"):
                    yield msgspec.json.decode(text, type=_Asked)
    except (OSError, ValueError, RecursionError) as error:
        where = f", line {number}" * (number and not isinstance(error, UnicodeError))
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read requests from {path}{where}: {reason}.") from None


def request_ids(source: Path) -> set[str]:
    """Reads the whole file, so that a bad one is refused before the model loads."""
    if source.exists() and not source.is_file():
        raise ConfigError(f"{source} is not a file, and so cannot be read twice; save it as one.")
    ids: dict[str, str] = {}
    for asked in _requests(source):
        if asked.custom_id in ids:
            raise ConfigError(f"{source} has the custom_id {asked.custom_id!r:.80} twice.")
        if asked.body.get("stream"):
            raise ConfigError(
                f"In {source}, {asked.custom_id!r:.80} asks for a stream; a file has none."
            )
        ids[asked.custom_id] = asked.id
    if not ids:
        raise ConfigError(f"{source} has no requests.")
    return set(ids.values())


@contextlib.contextmanager
def resume(path: Path, ids: Set[str], run: RunSettings) -> Iterator[tuple[BinaryIO, set[str]]]:
    """Gives the file to add to, and the ids that it lacks. Failures go, to be tried again."""
    left = set(ids)
    with contextlib.ExitStack() as stack:
        if results.is_a_stream(path):
            yield stack.enter_context(results.opened(path, "ab")), left
            return
        file = stack.enter_context(results.locked(path))
        is_tidy = True
        file.seek(0)
        for line in file:
            stored = _parse(line)
            if stored and stored.id in left and not stored.error:
                if difference := run.difference_from(stored.run):
                    raise results.foreign(path, difference)
                left.remove(stored.id)
            elif stored.error if stored else results.is_leftover(line):
                is_tidy = False
            else:
                raise results.foreign(path, "something else than results for these requests")
        if not is_tidy:
            file = stack.enter_context(results.tidied(path, file, _is_answer))
        yield file, left


def _parse(line: bytes) -> _Answered | None:
    try:
        return msgspec.json.decode(line, type=_Answered) if line.endswith(b"\n") else None
    except ValueError:
        return None


def _is_answer(line: bytes) -> bool:
    return (stored := _parse(line)) is not None and not stored.error


def answer(
    llm: InternalLLM, app: Any, source: Path, ids: Set[str], file: BinaryIO, run: RunSettings
) -> int:
    """Returns how many failed."""
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), trust_env=False)
    failed = 0

    async def one(asked: _Asked) -> None:
        nonlocal failed
        content = msgspec.json.encode(_with_a_seed(asked, run.seed))
        reply = await client.post(f"http://batch{asked.url}", content=content)
        body = reply.json()
        error = None
        if reply.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            raise EngineError(f"{body['error']['message']} The same command resumes.")
        if reply.is_error:
            error = {"code": str(body["error"]["code"]), "message": body["error"]["message"]}
        response = {"status_code": reply.status_code, "request_id": asked.id, "body": body}
        record = {"version": FILE_VERSION, "id": asked.id, "custom_id": asked.custom_id}
        record |= {"response": response, "error": error}
        record["run"] = run.to_record(filled_the_context=_may_have_filled(body, llm.max_model_len))
        results.append(file, msgspec.json.encode(record) + b"\n")
        failed += reply.is_error
        bar.update()

    with progress("Generating", total=len(ids)) as bar:
        try:
            keep_busy(llm, (one(each) for each in _requests(source) if each.id in ids))
        except OSError as error:
            raise results.cannot_write(Path(file.name), error) from None
    return failed


def _with_a_seed(asked: _Asked, run_seed: int | None) -> dict[str, Any]:
    """By its id, since a file's requests reach the engine in no fixed order."""
    if run_seed is None or asked.body.get("seed") not in (None, -1):
        return asked.body
    return asked.body | {"seed": int(digest_of(run_seed, asked.custom_id), 16)}


def _may_have_filled(body: dict[str, Any], context: int) -> bool:
    return (body.get("usage") or {}).get("total_tokens", 0) >= context
