"""The flags that name a file of prompts, and say how to read it where that is ambiguous."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from absl import flags

from nebulajax import ConfigError
from nebulajax.batch.prompt_file import FORMATS, PromptFile


def define_prompt_flags() -> Callable[[], PromptFile | None]:
    here: dict[str, Any] = {"module_name": sys.argv[0]}
    path = flags.DEFINE_string("prompts", None, "a text, JSON, JSON Lines or CSV file", **here)
    kind = flags.DEFINE_enum("prompt_format", None, FORMATS, "if its suffix does not say", **here)
    field = flags.DEFINE_string("prompt_field", None, "its column or key, if not prompt", **here)
    encoding = flags.DEFINE_string("encoding", None, "if it is not UTF-8, -16 or -32", **here)
    has_settings = flags.DEFINE_bool(
        "row_settings", True, "columns such as max_tokens are their rows' settings", **here
    )

    def read() -> PromptFile | None:
        if path.value is None:
            return None
        options = kind.value, field.value, encoding.value, has_settings.value
        return PromptFile(Path(path.value).expanduser(), *options)

    return read


def define_chat_flags() -> Callable[[], dict[str, Any] | None]:
    """The result gives the chat template's variables, or None if text is to be continued."""
    here: dict[str, Any] = {"module_name": sys.argv[0]}
    chat = flags.DEFINE_bool("chat", True, "text is a user's turn; --nochat continues it", **here)
    text = flags.DEFINE_string(
        "chat_template_kwargs", "{}", 'as {"enable_thinking": false}', **here
    )

    def read() -> dict[str, Any] | None:
        try:
            return msgspec.json.decode(text.value, type=dict) if chat.value else None
        except ValueError as error:
            raise ConfigError(f"--chat_template_kwargs must be a JSON object: {error}.") from None

    return read
