"""Joins a Ray cluster, or says quickly why it cannot."""

import logging
import socket
from typing import Any

from nebulajax.errors import ConfigError

_REACH_S = 5


def connect(address: str) -> Any:
    """Returns the `ray` module. A connection that the program has made itself is used as it is."""
    if address != "auto":
        _reach(address)
    try:
        import ray
    except ImportError:
        raise ConfigError("ray_address needs the ray extra: pip install '.[ray]'.") from None
    if not ray.is_initialized():
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            reason = str(error).strip().split("\n")[0]
            raise ConfigError(
                f"Cannot join the Ray cluster at {address} ({reason:.300}). This machine must be "
                "one of its nodes."
            ) from None
    return ray


def platform_of(address: str) -> str:
    resources = connect(address).cluster_resources()
    return next((name.lower() for name in ("GPU", "TPU") if resources.get(name)), "cpu")


def _reach(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise ConfigError(f"ray_address cannot be {address!r}; give the head's host:port, or auto.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _REACH_S).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot reach a Ray cluster at {address} ({error}); check `ray status`."
        ) from None
