"""How a worker's one connection is made, so that only its own engine is at the other end.

The worker's host listens for a moment, and takes the first caller who knows a fresh secret, which
went to the engine through Ray. The worker inherits that connection, and never listens itself.
"""

import contextlib
import hmac
import secrets
import selectors
import socket
import time

_SECRET_BYTES = 32
_OPEN_S = 20


class Door:
    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self.port = self._listener.getsockname()[1]
        self.secret = secrets.token_bytes(_SECRET_BYTES)

    def let_in(self) -> socket.socket:
        """Callers are heard side by side, so that a silent one keeps nobody out."""
        closes_s = time.monotonic() + _OPEN_S
        with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
            selector.register(stack.enter_context(self._listener), selectors.EVENT_READ)
            while (left_s := closes_s - time.monotonic()) > 0:
                for key, _ in selector.select(left_s):
                    if key.data is None:
                        caller = stack.enter_context(self._listener.accept()[0])
                        selector.register(caller, selectors.EVENT_READ, (caller, bytearray()))
                        continue
                    caller, said = key.data
                    more = b""
                    with contextlib.suppress(OSError):
                        more = caller.recv(_SECRET_BYTES - len(said))
                    said += more
                    if hmac.compare_digest(said, self.secret):
                        return _tuned(caller.dup())
                    if not more or len(said) == _SECRET_BYTES:
                        selector.unregister(caller)
                        caller.close()
        raise TimeoutError("the engine never connected")


def knock(address: str, port: int, secret: bytes) -> socket.socket:
    connection = socket.create_connection((address, port), _OPEN_S)
    connection.sendall(secret)
    return _tuned(connection)


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
