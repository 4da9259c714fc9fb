"""Checks a chat's tools, and makes the grammar that forces a call in Qwen3's format."""

import json
from typing import Any, Literal

import msgspec

from nebulajax.errors import RequestError
from nebulajax.params import StructuredOutputsParams
from nebulajax.server.schema import ChatBody, Json, convert
from nebulajax.text.chat import END_TOOL_CALL, TOOL_CALL
from nebulajax.text.grammar import json_rule
from nebulajax.text.tokenizer import Tokenizer

MAX_TOOLS = 128

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class _Function(msgspec.Struct):
    name: str
    parameters: Json | None = None


class _Tool(msgspec.Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Choice(msgspec.Struct):
    tools: list[_Tool]
    tool_choice: _Tool | str


def forced_calls(
    body: ChatBody, tools: list[Json], tokenizer: Tokenizer
) -> StructuredOutputsParams | None:
    """None if the model may choose."""
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"There are more than {MAX_TOOLS} tools.", "tools")
    asked = convert({"tools": tools, "tool_choice": body.tool_choice}, _Choice)
    if asked.tool_choice in ("none", "auto"):
        return None
    functions, may_repeat = [tool.function for tool in asked.tools], body.parallel_tool_calls
    if isinstance(named := asked.tool_choice, _Tool):
        functions = [each for each in functions if each.name == named.function.name]
        may_repeat = False
    if not functions:
        raise RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")

    def tag(text: str) -> str:
        token = tokenizer.tag_id(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    more = r' ("\n" call)*' if may_repeat else ""
    rules = [
        f"start: call{more}",
        rf'call: {tag(TOOL_CALL)} "\n" function "}}\n" {tag(END_TOOL_CALL)}',
        "function: " + " | ".join(map(_rule_of, functions)),
    ]
    return StructuredOutputsParams(grammar="\n".join(rules))


def _rule_of(function: _Function) -> str:
    opening = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
    schema: Any = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
    return f"{json.dumps(opening, ensure_ascii=False)} {json_rule(schema)}"
