"""Serves a model over the OpenAI and Anthropic APIs. It takes vLLM's flags too.

nebulajax serve HuggingFaceTB/SmolLM2-1.7B-Instruct
nebulajax serve ./model-Q4_K_M.gguf --port=8080 --api_key=SECRET
nebulajax serve --config=rtx4090x4
"""

import contextlib
import ipaddress
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

from absl import flags

from launch import common, logs
from nebulajax import ConfigError
from nebulajax.config import read_config
from nebulajax.engine.llm import InternalLLM
from nebulajax.server.http.access import Access, Network, host_name, is_loopback
from nebulajax.server.running import MAX_QUEUED, Server, bind

_WORKER_NICENESS = 7  # With too few cores, a starved front end could neither schedule nor refuse.

_ENGINE_OPTIONS = common.define_engine_flags(common.ALL_OPTIONS)
_HOST = flags.DEFINE_string("host", "127.0.0.1", "the address to listen on")
_PORT = flags.DEFINE_integer("port", 8000, "the port; 0 takes a free one", 0, 65535)
_NAMES = flags.DEFINE_list("served_model_name", [], "the names that clients call the model by")
_API_KEY = flags.DEFINE_string("api_key", None, "keys that clients must send; or NEBULAJAX_API_KEY")
_ORIGINS = flags.DEFINE_string("allowed_origins", "", "whose web pages may call it: URLs, or *")
_HOSTS = flags.DEFINE_list("allowed_hosts", [], "names that it answers to beside localhost, or *")
_PROXIES = flags.DEFINE_list(
    "forwarded_allow_ips", [], "proxies whose X-Forwarded-For is believed: addresses, networks or *"
)
_DRAIN_S = flags.DEFINE_float("drain_s", 30, "seconds for open requests after SIGTERM", 0)
_ADMIN_KEY = flags.DEFINE_string(
    "admin_key", None, "allows changing workers, weights and adapters; or NEBULAJAX_ADMIN_KEY"
)
_QUEUE = flags.DEFINE_integer(
    "max_queued_requests", MAX_QUEUED, "past so many, the reply is 429", 1
)
_TIMEOUT_S = flags.DEFINE_float(
    "request_timeout_s", None, "the longest that a request may take", 0.001, 1e7
)
_LOG_LEVEL = flags.DEFINE_enum(
    "log_level", "info", logs.LEVELS, "the least that is logged", case_sensitive=False
)
_LOG_FORMAT = flags.DEFINE_enum("log_format", "text", logs.FORMATS, "the form of each line")
_ACCESS_LOG = flags.DEFINE_bool("access_log", True, "log a line for each request, with no content")

_MOST_USED = (
    "model host port api_key served_model_name max_model_len quantization draft_model "
    "kv_cache_dir config"
)


@contextlib.contextmanager
def _log() -> Iterator[None]:
    logging.getLogger("nebulajax.access").disabled = not _ACCESS_LOG.value
    with logs.stamped(_LOG_LEVEL.value, _LOG_FORMAT.value):
        yield


def _engine_options() -> dict[str, Any]:
    options = _ENGINE_OPTIONS()
    if "config" not in options or "worker_niceness" not in read_config(options["config"]):
        options.setdefault("worker_niceness", _WORKER_NICENESS)
    return options


def _origins() -> list[str]:
    """With commas between, or as vLLM's list in JSON."""
    origins = [
        each.rstrip("/") for each in re.findall(r"""[^\s,"']+""", _ORIGINS.value.strip("[] "))
    ]
    for each in origins:
        if not re.fullmatch(r"\*|[\w+.-]+://[^/]+", each):
            raise ConfigError(f"{each!r} is no origin; write it like https://example.com:3000.")
    return origins


def _proxies() -> list[Network]:
    given = _PROXIES.value or os.environ.get("FORWARDED_ALLOW_IPS", "").replace(",", " ").split()
    networks = ["0.0.0.0/0", "::/0"] if "*" in given else given
    try:
        return [ipaddress.ip_network(network, strict=False) for network in networks]
    except ValueError as error:
        raise ConfigError(f"In forwarded_allow_ips, {error}.") from None


def _access(address: str) -> Access:
    """Bound to another `address` than loopback, it cannot know all of its names."""
    hosts = [_HOST.value, *_HOSTS.value] if is_loopback(address) or _HOSTS.value else ["*"]
    return Access(
        api_keys=common.keys_of(_API_KEY),
        admin_keys=common.keys_of(_ADMIN_KEY),
        origins=_origins(),
        hosts=[host_name(host.rpartition("://")[2]) for host in hosts],
        proxies=_proxies(),
    )


def main() -> None:
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(bind(_HOST.value, _PORT.value))
        access = _access(listener.getsockname()[0])
        llm = stack.enter_context(InternalLLM(**_engine_options()))
        Server(
            llm,
            _NAMES.value or [llm.model],
            access=access,
            drain_s=_DRAIN_S.value,
            max_queued=_QUEUE.value,
            timeout_s=_TIMEOUT_S.value,
        ).run([listener])


if __name__ == "__main__":
    common.run(main, most_used=_MOST_USED, log=_log)
