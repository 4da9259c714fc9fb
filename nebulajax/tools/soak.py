"""Loads a server, drops connections and kills its workers, and checks every reply."""

import asyncio
import collections
import contextlib
import json
import os
import random
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

_KINDS = 96  # Of request, each with its own prompt, seed and length.
_CONCURRENCY = 128  # While measuring the capacity.
_PASSES = 5
_DISCONNECTS = 0.1
_HUNG_S = 180
_MOST_OPEN = 4096  # Past it the server is not keeping up even with its refusals.
_GOOD = ("right", "disconnected", "refused")
_BAD = ("wrong", "hung", "failed", "piled_up")
_AFTERMATH_S = 1  # A wait that overlaps this long after a kill is put down to it.


def _spread(seconds: list[float]) -> dict[str, float]:
    return {"median": statistics.median(seconds or [0]), "longest": max(seconds, default=0)}


def _by_thirds(samples: list[float]) -> dict[str, float]:
    size = max(len(samples) // 3, 1)
    thirds = {"first": samples[:size], "middle": samples[size:-size], "last": samples[-size:]}
    return {name: statistics.median(own) for name, own in thirds.items() if own}


class Soak:
    """The server listens on loopback. The clients use bare sockets, to leave it the cores."""

    def __init__(self, port: int, server: psutil.Process) -> None:
        self._port = port
        self._server = server
        self._random = random.Random(0)
        self._bodies = [self._body(seed) for seed in range(_KINDS)]
        self._expected: dict[int, str] = {}
        self._counts = collections.Counter[str]()
        self._killed_s = 0.0
        self._pauses: list[float] = []
        self._other_pauses = collections.defaultdict[int, float](float)  # The longest, by second.
        self._refusals: list[float] = []
        self._memory_mb: list[float] = []

    async def run(
        self, seconds: float, load: float, kill_every_s: float, progress: Callable[[float], object]
    ) -> dict[str, Any]:
        """`load` is the arrival rate over the server's capacity."""
        capacity = await self._measure_capacity()
        descriptors = {"before": await self._idle_descriptors()}
        began_s = time.monotonic()
        clients = set[asyncio.Task[None]]()
        killing = asyncio.create_task(self._kill_workers(kill_every_s))
        due_s = began_s
        most_open = 0
        while (due_s := due_s + self._random.expovariate(load * capacity)) < began_s + seconds:
            if (early_s := due_s - time.monotonic()) > 0:
                await asyncio.sleep(early_s)
                progress(due_s - began_s)
            if len(clients) >= _MOST_OPEN:
                self._counts["piled_up"] += 1
                continue
            clients.add(client := asyncio.create_task(self._client(due_s)))
            client.add_done_callback(clients.discard)
            most_open = max(most_open, len(clients))
        offered_s = time.monotonic() - began_s
        if killing.done():
            killing.result()  # It can only have failed.
        killing.cancel()
        await asyncio.gather(*clients)
        stats = await self._settled_stats()
        descriptors["after"] = await self._idle_descriptors()
        bad = sum(self._counts[name] for name in _BAD)
        is_whole = all(worker["state"] == "ready" for worker in stats["workers"])
        has_leaked = stats["host_pages_in_use"] or descriptors["after"] > descriptors["before"]
        return {
            "ok": not bad and is_whole and not has_leaked,
            "capacity_requests_per_s": capacity,
            "offered_over_capacity": self._counts.total() / offered_s / capacity,
            "served_requests_per_s": self._counts["right"] / offered_s,
            "requests": {name: self._counts[name] for name in _GOOD + _BAD},
            "most_open_connections": most_open,
            "refusal_s": _spread(self._refusals),
            "kills": len(self._pauses),
            "pause_after_kill_s": _spread(self._pauses),
            "pause_in_other_seconds_s": _spread(list(self._other_pauses.values())),
            "memory_mb": _by_thirds(self._memory_mb),
            "descriptors": descriptors,
            **{name: stats[name] for name in ("restarts", "host_pages_in_use")},
        }

    def _body(self, seed: int) -> bytes:
        prompt = [65] * 48 * (seed % 3 == 0)  # A shared prefix.
        prompt += self._random.choices(range(32, 256), k=self._random.randint(1, 100))
        body = {"prompt": prompt, "max_tokens": self._random.randint(16, 200), "seed": seed}
        return json.dumps(
            body | {"temperature": seed % 2, "ignore_eos": True, "stream": True}
        ).encode()

    async def _measure_capacity(self) -> float:
        """The undisturbed answers come from here too."""

        async def take_turns(kinds: Iterator[int]) -> None:
            for kind in kinds:
                text = await self._stream(kind)
                assert text and self._expected.setdefault(kind, text) == text, "it is unsteady"

        for passes in (1, _PASSES):  # The first fills the prefix cache.
            kinds = iter(passes * list(range(_KINDS)))
            began_s = time.monotonic()
            await asyncio.gather(*(take_turns(kinds) for _ in range(_CONCURRENCY)))
        return _PASSES * _KINDS / (time.monotonic() - began_s)

    async def _client(self, due_s: float) -> None:
        kind = self._random.randrange(_KINDS)
        leaves = self._random.random() < _DISCONNECTS
        try:
            async with asyncio.timeout(_HUNG_S):
                text = await self._stream(kind, self._random.randrange(5) if leaves else -1)
        except TimeoutError:
            outcome = "hung"
        except (OSError, EOFError, LookupError):
            outcome = "failed"
        else:
            expected = self._expected[kind][: len(text or "") if leaves else None]
            outcome = "wrong" if text != expected else "disconnected" if leaves else "right"
            if text is None:
                outcome = "refused"
                self._refusals.append(time.monotonic() - due_s)
        self._counts[outcome] += 1

    async def _stream(self, kind: int, chunks: int = -1) -> str | None:
        """Up to so many chunks' text, or None for a 429."""
        reader, writer = await self._send("POST /v1/completions", self._bodies[kind])
        with contextlib.closing(writer):
            if b" 429 " in await reader.readline():
                return None
            text = ""
            last_s = None
            while chunks and b"[DONE]" not in (line := await reader.readuntil(b"\n")):
                if line.startswith(b"data: "):
                    text = text + json.loads(line[6:])["choices"][0]["text"]
                    chunks = chunks - 1
                    now = time.monotonic()
                    if last_s and last_s < self._killed_s + _AFTERMATH_S:
                        self._pauses[-1] = max(self._pauses[-1], now - max(last_s, self._killed_s))
                    elif last_s and self._killed_s:
                        second = int(last_s)
                        self._other_pauses[second] = max(self._other_pauses[second], now - last_s)
                    last_s = now
            return text

    async def _send(
        self, route: str, body: bytes = b""
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        head = f"{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return reader, writer

    async def _stats(self) -> dict[str, Any]:
        reader, writer = await self._send("GET /stats")
        with contextlib.closing(writer):
            return json.loads((await reader.read()).split(b"\r\n\r\n", 1)[1])

    async def _settled_stats(self) -> dict[str, Any]:
        for _ in range(_HUNG_S):
            stats = await self._stats()
            if {w["state"] for w in stats["workers"]} == {"ready"} and not stats[
                "host_pages_in_use"
            ]:
                break
            await asyncio.sleep(1)
        return stats

    async def _kill_workers(self, every_s: float) -> None:
        """Each in turn. The server is sampled just before."""
        while True:
            await asyncio.sleep(every_s)
            workers = (await self._stats())["workers"]
            victim = workers[len(self._pauses) % len(workers)]
            if victim["state"] != "ready":
                continue
            self._memory_mb.append(await asyncio.to_thread(self._measure_memory_mb))
            os.kill(victim["pid"], signal.SIGKILL)
            self._killed_s = time.monotonic()
            self._pauses.append(0)

    def _measure_memory_mb(self) -> float:
        return sum(each.memory_full_info().pss for each in self._processes()) / 1e6

    def _processes(self) -> list[psutil.Process]:
        return [self._server, *self._server.children()]

    async def _idle_descriptors(self) -> int:
        """Under load the clients' connections would hide a leak."""
        await asyncio.sleep(1)
        return sum(each.num_fds() for each in self._processes())
