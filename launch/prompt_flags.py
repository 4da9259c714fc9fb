"""The flags that name a file of prompts, and say how to read it where that is ambiguous."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import flags

from nebulajax.batch.prompt_file import FORMATS, PromptFile


def define_prompt_flags() -> Callable[[], PromptFile | None]:
    here: dict[str, Any] = {"module_name": sys.argv[0]}
    path = flags.DEFINE_string("prompts", None, "a text, JSON, JSON Lines or CSV file", **here)
    kind = flags.DEFINE_enum("prompt_format", None, FORMATS, "if its suffix does not say", **here)
    field = flags.DEFINE_string("prompt_field", None, "its column or key, if not prompt", **here)
    encoding = flags.DEFINE_string("encoding", None, "if it is not UTF-8, -16 or -32", **here)

    def read() -> PromptFile | None:
        if path.value is None:
            return None
        return PromptFile(Path(path.value).expanduser(), kind.value, field.value, encoding.value)

    return read
