"""The tools of `/v1/responses`, as the plain functions that a chat has."""

import contextlib
import json
from typing import Literal, NamedTuple

import msgspec

from nebulajax.engine.fields import Json
from nebulajax.errors import RequestError

_LONGEST_NAMESPACE = 128  # Each of its tools has a copy.
# Codex offers these unasked. OpenAI would run them, so the model is not shown them.
_Hosted = Literal["web_search", "web_search_preview", "image_generation", "tool_search"]


class Tool(msgspec.Struct):
    type: Literal["function", "custom", "namespace"] | _Hosted
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    format: Json = {}  # Of a custom tool's text.
    tools: list["Tool"] = []  # A namespace's.


class Offered(NamedTuple):
    tool: Tool
    namespace: str | None

    @property
    def is_custom(self) -> bool:
        return self.tool.type == "custom"


def flat_name(name: str, namespace: str | None) -> str:
    if len(namespace or "") > _LONGEST_NAMESPACE:
        raise RequestError(f"A namespace's name is over {_LONGEST_NAMESPACE} characters.", "tools")
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def offered(tools: list[Tool], namespace: str | None = None) -> dict[str, Offered]:
    """By the names that the model knows them by."""
    found: dict[str, Offered] = {}
    for tool in tools:
        if _is_hosted(tool):
            continue
        if not tool.name or (namespace and tool.tools):
            raise RequestError("A tool needs a name, and namespaces do not nest.", "tools")
        if tool.type == "namespace":
            found |= offered(tool.tools, tool.name)
        else:
            found[flat_name(tool.name, namespace)] = Offered(tool, namespace)
    return found


def hosted(tools: list[Tool]) -> list[str]:
    return [each.type for each in tools if _is_hosted(each)]


def _is_hosted(tool: Tool) -> bool:
    return tool.type not in ("function", "custom", "namespace")


def as_functions(tools: list[Tool]) -> list[Json]:
    return [_function(name, own.tool) for name, own in offered(tools).items()]


def _function(name: str, tool: Tool) -> Json:
    """A custom tool takes free text, which becomes its one argument."""
    function = {"name": name, "description": tool.description, "parameters": tool.parameters}
    if tool.type == "custom":
        grammar = tool.format.get("definition")
        text = {"type": "string"} | (
            {"description": f"In this grammar: {grammar}"} if grammar else {}
        )
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        function["parameters"] = schema
    return {"type": "function", "function": {n: e for n, e in function.items() if e is not None}}


def custom_input(arguments: str) -> str:
    """What a model wrote in some other form is passed on whole."""
    with contextlib.suppress(ValueError, RecursionError):
        if list(parsed := json.loads(arguments)) == ["input"] and isinstance(parsed["input"], str):
            return parsed["input"].encode().decode()
    return arguments
