"""Serves the OpenAI completions and chat API.

python -m launch.serve --config=cpu
"""

import contextlib
import os

from absl import flags

from launch import common
from nebulajax import LLM, ConfigError
from nebulajax.server.running import Server, bind

_ENGINE_OPTIONS = common.define_engine_flags()
_HOST = flags.DEFINE_string("host", "127.0.0.1", "the address to listen on")
_PORT = flags.DEFINE_integer("port", 8000, "the port; 0 takes a free one", 0, 65535)
_NAMES = flags.DEFINE_list("served_model_name", [], "the names that clients call the model by")
_API_KEY = flags.DEFINE_string("api_key", None, "what clients must send; or NEBULAJAX_API_KEY")
_DRAIN_S = flags.DEFINE_float("drain_s", 30, "seconds for open requests after SIGTERM", 0)


def main() -> None:
    api_key = os.environ.get("NEBULAJAX_API_KEY") if _API_KEY.value is None else _API_KEY.value
    if api_key is not None and not api_key.strip():  # Often a variable that was never set.
        raise ConfigError("The API key is empty; give one, or leave it out to serve everyone.")
    with (
        contextlib.closing(bind(_HOST.value, _PORT.value)) as listener,
        LLM(**_ENGINE_OPTIONS()) as llm,
    ):
        names, key = _NAMES.value or [llm.model], api_key and api_key.strip()
        Server(llm, names, api_key=key, drain_s=_DRAIN_S.value).run([listener])


if __name__ == "__main__":
    common.run(main)
