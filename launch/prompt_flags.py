"""The flags that name a file of prompts, and say how to read it where that is ambiguous."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from absl import flags

from nebulajax import ConfigError
from nebulajax.batch.prompt_file import FORMATS, PromptFile
from nebulajax.batch.prompt_template import PromptTemplate


def define_prompt_flags() -> Callable[[], PromptFile | None]:
    here: dict[str, Any] = {"module_name": sys.argv[0]}
    path = flags.DEFINE_string("prompts", None, "a text, JSON, JSON Lines or CSV file", **here)
    kind = flags.DEFINE_enum("prompt_format", None, FORMATS, "if its suffix does not say", **here)
    field = flags.DEFINE_string("prompt_field", None, "its column or key, if not prompt", **here)
    encoding = flags.DEFINE_string("encoding", None, "if it is not UTF-8, -16 or -32", **here)
    has_settings = flags.DEFINE_bool(
        "row_settings", True, "columns such as max_tokens are their rows' settings", **here
    )
    template = flags.DEFINE_string(
        "template", None, "makes each row's prompt from its columns, as 'Classify: {text}'", **here
    )

    def read() -> PromptFile | None:
        if template.value is not None and (path.value is None or field.value):
            raise ConfigError("--template needs a file of --prompts, and no --prompt_field.")
        if path.value is None:
            return None
        return PromptFile(
            Path(path.value).expanduser(),
            format=kind.value,
            field=field.value,
            encoding=encoding.value,
            has_settings=has_settings.value,
            template=None if template.value is None else PromptTemplate(template.value),
        )

    return read


def define_system_flag() -> flags.FlagHolder[str | None]:
    return flags.DEFINE_string("system", None, "the system prompt", module_name=sys.argv[0])


def define_template_variables_flag() -> Callable[[], dict[str, Any]]:
    text = flags.DEFINE_string(
        "chat_template_kwargs",
        "{}",
        'the chat template\'s variables; {"enable_thinking": false} turns reasoning off',
        module_name=sys.argv[0],
    )

    def read() -> dict[str, Any]:
        try:
            return msgspec.json.decode(text.value, type=dict)
        except ValueError as error:
            raise ConfigError(f"--chat_template_kwargs must be a JSON object: {error}.") from None

    return read


def define_chat_flags() -> Callable[[], dict[str, Any] | None]:
    """The result gives the chat template's variables, or None if text is to be continued."""
    is_chat = flags.DEFINE_bool(
        "chat", True, "text is a user's turn; --nochat continues it", module_name=sys.argv[0]
    )
    variables = define_template_variables_flag()
    return lambda: variables() if is_chat.value else None
