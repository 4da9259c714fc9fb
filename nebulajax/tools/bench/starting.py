"""Times a server from its command to the first token of its first answer."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any

from nebulajax.errors import EngineError

_POLL_S = 0.02
_LOADING = 503  # llama.cpp listens before it has loaded.
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def first_token_s(command: str, environment: Mapping[str, str], linger_s: float = 0) -> float:
    """`command` has `{port}` in it. The server is left running for `linger_s` afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    began_s = time.perf_counter()
    with _running(command.replace("{port}", str(port)), environment) as server:
        while not (models := _ask(port, "models")) or not _answers(port, models["data"][0]["id"]):
            if server.poll() is not None:
                raise EngineError(f"It ended with status {server.returncode}")
            time.sleep(_POLL_S)
        seconds = time.perf_counter() - began_s
        time.sleep(linger_s)
    return seconds


def _answers(port: int, model: str) -> bool:
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = {"model": model, "messages": messages, "max_tokens": 1, "temperature": 0}
    return _ask(port, "chat/completions", body) is not None


def _ask(port: int, route: str, body: Any = None) -> Any:
    """None if the server is not ready."""
    content = None if body is None else json.dumps(body).encode()
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/{route}", content, headers)
    try:
        with _direct.open(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code != _LOADING:
            raise EngineError(f"It answered {error.code} for {route}") from None
    except OSError:
        pass
    return None


@contextlib.contextmanager
def _running(command: str, environment: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    with tempfile.TemporaryFile() as log:
        try:
            with subprocess.Popen(
                shlex.split(command), stdout=log, stderr=log, env=os.environ | dict(environment)
            ) as server:
                try:
                    yield server
                finally:
                    server.send_signal(signal.SIGTERM)
        except (EngineError, OSError) as error:
            log.seek(0)
            said = log.read().decode(errors="replace")[-400:]
            raise EngineError(f"Cannot time `{command}`. {error}. {said}") from None
