"""Serves the OpenAI completions and chat API.

python -m launch.serve --config=cpu
"""

import asyncio
import contextlib
import socket
import sys

import uvicorn
from absl import flags

from launch import common
from nebulajax import LLM, ConfigError
from nebulajax.server.app import create_app

_ENGINE_OPTIONS = common.define_engine_flags()
_HOST = flags.DEFINE_string("host", "127.0.0.1", "the address to listen on")
_PORT = flags.DEFINE_integer("port", 8000, "the port; 0 takes a free one", 0, 65535)

_SHUTDOWN_S = 3


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: LLM) -> None:
        super().__init__(config)
        self._llm = llm

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Closes the engine first, so that each open request ends with a proper error."""
        await asyncio.to_thread(self._llm.close)
        await super().shutdown(sockets)


def _bind(host: str, port: int) -> socket.socket:
    """Done before the models load, so that a taken port is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        listener.bind((host, port))
        # That let us take over from a server that just ended. Now nobody may share the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port."
        ) from None
    return listener


def main() -> None:
    with (
        contextlib.closing(_bind(_HOST.value, _PORT.value)) as listener,
        LLM(**_ENGINE_OPTIONS()) as llm,
    ):
        config = uvicorn.Config(
            create_app(llm), log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_S
        )
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {llm.model} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        _Server(config, llm).run([listener])


if __name__ == "__main__":
    common.run(main)
