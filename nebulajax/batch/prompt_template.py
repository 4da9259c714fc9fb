"""Makes a row's prompt from its columns, as in `Classify: {text}`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from nebulajax.batch.table import plain
from nebulajax.errors import ConfigError

# Braces that hold a quote or no letter or digit are plain text, so a template can show JSON.
_NAME = r"""(?=[^{}]*\w)[^{}"'\n]+"""
_PLACEHOLDER = re.compile(rf"\\(\{{)|\{{\{{({_NAME})\}}\}}|\{{({_NAME})\}}")


class PromptTemplate:
    """`{name}` and `{{ name }}` both stand for a column, and `\\{` for a brace."""

    def __init__(self, text: str) -> None:
        self._text = text
        names = (found[2] or found[3] for found in _PLACEHOLDER.finditer(text) if not found[1])
        self.names = tuple(dict.fromkeys(map(plain, names)))
        if not self.names:
            raise ConfigError("--template names no column; write it like 'Classify: {text}'.")

    def fill(self, row: Mapping[str, Any]) -> str:
        """A cell's own braces stay as they are. It raises `ValueError` for a row of no use."""
        cells = {plain(name): cell_text(value) for name, value in row.items()}
        for name in self.names:
            if name not in cells:
                raise ValueError(
                    f"has no {name}, which --template names; it has {', '.join(row):.200}"
                )
        if not any(cells[name].strip() for name in self.names):
            raise ValueError(f"has nothing in {' or '.join(self.names)}")
        return _PLACEHOLDER.sub(
            lambda found: found[1] or cells[plain(found[2] or found[3])], self._text
        )


def cell_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
