"""Talks with a model, here or on a running server. With a pipe or --prompt, it answers once.

nebulajax chat HuggingFaceTB/SmolLM2-1.7B-Instruct
nebulajax chat --url=http://localhost:8000
git diff | nebulajax chat ./model-Q4_K_M.gguf --prompt="Write a commit message for this."
"""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

from launch import common, prompt_flags, sampling_flags
from nebulajax import ConfigError, RequestError, SamplingParams
from nebulajax.config import decode_text
from nebulajax.images.sources import as_data_url, read_file
from nebulajax.terminal.conversation import Conversation
from nebulajax.terminal.models import ChatModel, LocalModel, RemoteModel
from nebulajax.terminal.prompting import converse
from nebulajax.terminal.views import PipeView, ScreenView

_ENGINE_OPTIONS = common.define_engine_flags()
_URL = flags.DEFINE_string("url", None, "a running server to talk to: any with OpenAI's API")
_API_KEY = flags.DEFINE_string("api_key", None, "that server's key; or NEBULAJAX_API_KEY")
_PROMPT = flags.DEFINE_string("prompt", None, "one message to answer; what is piped in follows it")
_IMAGES = flags.DEFINE_multi_string("image", [], "an image file for the first message; may repeat")
_SYSTEM = prompt_flags.define_system_flag()
_VARIABLES = prompt_flags.define_template_variables_flag()
_HISTORY = flags.DEFINE_bool("history", True, "keep typed messages in ~/.local/state/nebulajax")
_SAMPLING = sampling_flags.define_sampling_flags(max_tokens=None)

_MOST_USED = (
    "model url api_key system prompt image temperature max_tokens chat_template_kwargs "
    "max_model_len"
)


def _single_message() -> str | None:
    """None if there is a person to ask."""
    if sys.stdin.isatty() and _PROMPT.value is None:
        return None
    try:
        piped = "" if sys.stdin.isatty() else decode_text(sys.stdin.buffer.read())
    except UnicodeError:
        raise RequestError("What was piped in is not Unicode text; convert it to UTF-8.") from None
    parts = [part.strip("\r\n") for part in (_PROMPT.value or "", piped) if part.strip()]
    if not parts:
        raise RequestError("There is no message; pipe one in, pass --prompt, or use a terminal.")
    return "\n\n".join(parts)


def _fields() -> dict[str, Any]:
    given = {flag.name: flag.value for flag in _SAMPLING if flag.value != flag.default}
    SamplingParams(**given)  # A bad value is refused before the model loads.
    variables = _VARIABLES()
    return given | ({"chat_template_kwargs": variables} if variables else {})


@contextlib.contextmanager
def _model() -> Iterator[ChatModel]:
    options = _ENGINE_OPTIONS()
    if _URL.value:
        if for_an_engine := sorted(options.keys() - {"model", "config"}):
            raise ConfigError(f"With --url, it is the server that takes --{for_an_engine[0]}.")
        keys = common.keys_of(_API_KEY)
        yield RemoteModel(_URL.value, keys[0] if keys else None, options.get("model"))
        return
    # These take a second, which a server's client is spared.
    from nebulajax.engine.llm import InternalLLM
    from nebulajax.server.service import Service

    with InternalLLM(**options) as llm:
        yield LocalModel(Service.for_one_client(llm, [llm.model]))


def main() -> None:
    fields = _fields()
    message = _single_message()
    view = ScreenView() if sys.stdout.isatty() else PipeView()
    images = [as_data_url(read_file(Path(name))) for name in _IMAGES.value]
    with _model() as model:
        conversation = Conversation(model, view, _SYSTEM.value, fields)
        conversation.images = images
        if message is None:
            converse(conversation, keeps_history=_HISTORY.value)
        else:
            conversation.ask(message)


if __name__ == "__main__":
    common.run(main, most_used=_MOST_USED)
