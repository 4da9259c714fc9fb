"""What one client's heaviest requests cost another, whose own are short."""

import asyncio
import collections
import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

from nebulajax.tools.local_server import LocalServer

_SHORT = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
_LONGEST_CASE_S = 10  # A heavy request that is still running then is given up.


def _post(body: dict[str, Any] | bytes) -> bytes:
    raw = body if isinstance(body, bytes) else json.dumps(_SHORT | body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(raw)}\r\n\r\n".encode() + raw


def chained_schema(links: int) -> dict[str, Any]:
    chain = {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(links)}
    return {"$ref": "#/$defs/a0", "$defs": chain | {f"a{links}": {"type": "null"}}}


def chained_grammar(links: int) -> str:
    return "\n".join(["start: A0", *(f"A{n}: A{n + 1}" for n in range(links)), f'A{links}: "a"'])


def optional_keys(count: int, prefix: str = "p") -> dict[str, Any]:
    return {
        "properties": {f"{prefix}{n}": {"type": "null"} for n in range(count)},
        "type": "object",
    }


def _filled(field: str, item: bytes) -> bytes:
    items = (item + b",") * (16_000_000 // (len(item) + 1)) + item
    return _post(b'{"%s": [%s], "model": ""}' % (field.encode(), items))


_SCORING = {"prompt": [n % 251 for n in range(2000)], "echo": True, "logprobs": 20, "n": 128}

# Each is what the heavy client sends, on a connection apiece.
CASES: dict[str, Callable[[], list[bytes]]] = {
    "nothing": list,
    "3,000 chained $refs": lambda: [_post({"json_schema": chained_schema(3000)})],
    "7,000 chained rules": lambda: [_post({"grammar": chained_grammar(7000)})],
    "2,000 tokens scored, n=128": lambda: [_post(_SCORING)],
    "the same, streamed": lambda: [_post(_SCORING | {"stream": True, "cache_salt": "s"})],
    "3,000 optional keys": lambda: [_post({"json_schema": optional_keys(3000)})],
    "16 schemas of 1,000 optional keys": lambda: [
        _post({"json_schema": optional_keys(1000, f"p{n}")}) for n in range(16)
    ],
    "2,500 choices": lambda: [_post({"guided_choice": [f"item {n}" for n in range(2500)]})],
    "16 MB of []": lambda: [_filled("unknown", b"[]")],
    "8 prompts of 2 million ids": lambda: [_filled("prompt", b"7000000")] * 8,
    "40 uploads stalled at 15 MiB": lambda: [_filled("unknown", b"[]")[: 15 << 20]] * 40,
    "1,000 half headers": lambda: [b"POST /v1/completions HTTP/1.1\r\nHo"] * 1000,
    "1,024 outputs of 2,000 tokens": lambda: [
        _post({"prompt": list("abcdefgh"), "n": 128, "max_tokens": 2000})
    ],
    "512 prompts of 2,000 tokens": lambda: [
        _post({"prompt": [[n % 256, n // 256] * 1000 for n in range(512)]})
    ],
}


async def _exchange(port: int, request: bytes) -> str:
    """The reply's status, once all of it has been read."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        try:
            for at in range(0, len(request), 1 << 20):
                writer.write(request[at : at + (1 << 20)])
                await writer.drain()
            status = (await reader.readline())[9:12].decode()
            while await reader.read(1 << 20):
                pass
        except ConnectionError:
            return "cut off"
        return status or "cut off"


async def run_case(server: LocalServer, name: str) -> dict[str, Any]:
    heavy = [asyncio.create_task(_exchange(server.port, each)) for each in CASES[name]()]
    waits = []
    memory = [0]

    async def watch_memory() -> None:
        while True:
            memory[0] = max(memory[0], server.process.memory_info().rss)
            await asyncio.sleep(0.005)

    watching = asyncio.create_task(watch_memory())
    began_s = time.monotonic()
    while (now := time.monotonic()) < began_s + (
        1 if all(each.done() for each in heavy) else _LONGEST_CASE_S
    ):
        status = await _exchange(server.port, _post({}))
        waits.append(time.monotonic() - now if status == "200" else float("inf"))
        await asyncio.sleep(0.02)
    got = collections.Counter(each.result() if each.done() else "open" for each in heavy)
    for task in (watching, *heavy):
        task.cancel()
    await asyncio.sleep(1)
    return {
        "longest_wait_s": max(waits),
        "front_end_mib": memory[0] >> 20,
        "heavy_client_got": ", ".join(f"{count} x {status}" for status, count in got.items()),
    }
