"""Sends prompts to our engine or to any OpenAI-style server: at a concurrency or a rate.

A string is sent as a user's turn in a chat, and token ids as a completion.
"""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol, cast

import httpx

from nebulajax.engine.llm import InternalLLM
from nebulajax.errors import EngineError
from nebulajax.params import SamplingParams
from nebulajax.sched.interface import JobRecord
from nebulajax.sim.figures import RequestRecord, Trace

Prompt = str | list[int] | list[dict[str, Any]]


def _conversation(prompt: Any) -> list[dict[str, Any]] | None:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return prompt if isinstance(prompt[0], dict) else None


class Subject(Protocol):
    """What a benchmark drives."""

    workers: int

    def begin_run(self) -> list[JobRecord]:
        """A list that fills with the run's jobs, if they can be seen."""

    def stream(self, prompt: Prompt, params: SamplingParams) -> AsyncIterator[int]:
        """Yields the number of tokens in each delivery."""

    def close(self) -> None: ...


class EngineSubject:
    def __init__(self, llm: InternalLLM) -> None:
        self._llm = llm
        self.close = llm.close
        self.workers = len(llm.stats()["workers"])

    def begin_run(self) -> list[JobRecord]:
        jobs = self._llm.engine.jobs = []
        return jobs

    async def stream(self, prompt: Prompt, params: SamplingParams) -> AsyncIterator[int]:
        if messages := _conversation(prompt):
            deltas = self._llm.stream_chat(messages, params)
        else:
            deltas = self._llm.stream(cast(list[int], prompt), params)
        async for delta in deltas:
            yield len(delta.token_ids)


class UrlSubject:
    workers = 0

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._tls = httpx.create_ssl_context()  # Slow to make, so all requests share it.
        try:
            reply = httpx.get(f"{self._base}/models", headers=self._headers)
            if reply.status_code == httpx.codes.UNAUTHORIZED:
                raise EngineError(f"The server at {url} wants another key; pass --api_key.")
            models = reply.raise_for_status().json()
            self.model = models["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
            raise EngineError(f"No OpenAI-style server at {url} ({error}); check --url.") from None

    def begin_run(self) -> list[JobRecord]:
        return []

    async def stream(self, prompt: Prompt, params: SamplingParams) -> AsyncIterator[int]:
        """A chunk may hold any number of tokens, so the final usage supplies the difference."""
        route = "completions"
        body: dict[str, Any] = {"prompt": prompt}
        if messages := _conversation(prompt):
            route = "chat/completions"
            body = {"messages": messages}
        body |= {
            name: getattr(params, name) for name in ("max_tokens", "temperature", "ignore_eos")
        }
        body |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        counted = 0
        async for chunk in self._chunks(route, body):
            said = [choice.get("delta", choice) for choice in chunk.get("choices", [])]
            if any(
                each.get(key) for each in said for key in ("text", "content", "reasoning_content")
            ):
                counted += 1
                yield 1
            if (rest := (chunk.get("usage") or {}).get("completion_tokens", 0) - counted) > 0:
                counted += rest
                yield rest

    def close(self) -> None:
        pass

    async def _chunks(self, route: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        try:
            async with (
                httpx.AsyncClient(timeout=None, verify=self._tls, headers=self._headers) as client,
                client.stream("POST", f"{self._base}/{route}", json=body) as reply,
            ):
                if reply.is_error:
                    raise EngineError(f"The server refused: {(await reply.aread())[:300]!r}")
                async for line in reply.aiter_lines():
                    if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                        if "error" in (chunk := json.loads(data)):
                            raise EngineError(f"The server failed: {chunk['error']}")
                        yield chunk
        except httpx.HTTPError as error:
            raise EngineError(f"The connection to {self._base} broke ({error!r}).") from None


def run_load(
    subject: Subject,
    prompts: Sequence[Prompt],
    params: SamplingParams,
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    seed: int = 0,
) -> Trace:
    trace = Trace(jobs=subject.begin_run())
    generator = random.Random(seed)

    async def request(prompt: Prompt, delay_s: float, turns: asyncio.Semaphore) -> None:
        await asyncio.sleep(delay_s)
        async with turns:
            record = RequestRecord(time.monotonic_ns())
            trace.requests.append(record)
            async for tokens in subject.stream(prompt, params):
                record.deliveries.append((time.monotonic_ns(), tokens))
            record.finished = bool(record.deliveries)

    async def all_requests() -> None:
        turns = asyncio.Semaphore(concurrency or len(prompts))
        delay_s = 0.0
        requests = []
        for prompt in prompts:
            requests.append(request(prompt, delay_s, turns))
            delay_s += generator.expovariate(rate) if rate else 0
        await asyncio.gather(*requests)
        await asyncio.sleep(0.1)  # The last jobs are recorded when their write-backs end.

    asyncio.run(all_requests())
    return trace
