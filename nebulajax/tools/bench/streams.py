"""Many streams at once over bare sockets, so that the client takes little of the server's cores.

It is a process of its own, which takes `main`'s arguments and prints JSON.
"""

import asyncio
import json
import random
import socket
import sys
import time
from typing import Any

STALLED_SAMPLES = 32


def _request(body: dict[str, Any]) -> bytes:
    raw = json.dumps(body | {"stream": True, "temperature": 0, "ignore_eos": True}).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(raw)}\r\n\r\n".encode() + raw


async def _read(port: int, prompt: list[int], max_tokens: int) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    usage = {"include_usage": True}
    writer.write(_request({"prompt": prompt, "max_tokens": max_tokens, "stream_options": usage}))
    reply = await reader.read()
    writer.close()
    return int(reply.rsplit(b'"completion_tokens":', 1)[1].split(b",")[0])


def _stall(port: int, prompt: list[int], max_tokens: int) -> socket.socket:
    """An ordinary request, whose reply is never read."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", port))
    connection.sendall(_request({"prompt": prompt, "max_tokens": max_tokens, "n": STALLED_SAMPLES}))
    return connection


async def main(
    port: int, streams: int, prompt_tokens: int, max_tokens: int, seed: int, stalled: int
) -> None:
    generator = random.Random(seed)
    prompts = [generator.choices(range(32, 256), k=prompt_tokens) for _ in range(streams)]
    # A stalled client has the samples of that many streams, so that the work stays the same.
    split = stalled * STALLED_SAMPLES
    began = time.perf_counter()
    connections = [_stall(port, prompt, max_tokens) for prompt in prompts[:stalled]]
    tokens = await asyncio.gather(*(_read(port, prompt, max_tokens) for prompt in prompts[split:]))
    seconds = time.perf_counter() - began
    print(json.dumps({"tokens_per_s": (sum(tokens) + split * max_tokens) / seconds}))
    for connection in connections:
        connection.close()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
