"""Whoever is told what a reply holds, as a markup reads it."""

from collections.abc import Mapping
from typing import Any

from nebulajax.text.argument_types import ArgumentType


class Listener:
    """This one ignores it all, which serves for looking ahead."""

    def __init__(self, tools: Mapping[str, Any]) -> None:
        self.tools = tools  # Each one's schema, by name.

    def reasoning(self, text: str) -> None:
        pass

    def content(self, text: str) -> None:
        pass

    def new_paragraph(self) -> None:
        """Any further reasoning or content stands apart from what came before."""

    def call(self, name: str) -> None:
        pass

    def arguments(self, text: str) -> None:
        """More JSON for the latest call."""

    def begin_call(self, name: str) -> ArgumentType:
        """Returns the type of its arguments."""
        self.call(name)
        return ArgumentType.of_tool(self.tools.get(name))
