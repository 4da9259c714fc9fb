"""Checks a chat's tools, and works out which of them the model may or must call."""

import json
from typing import Literal, NamedTuple

import msgspec

from nebulajax.engine.fields import Json, convert
from nebulajax.errors import RequestError
from nebulajax.params import StructuredOutputsParams
from nebulajax.server.schema import ChatBody
from nebulajax.text.grammar import Form

MAX_TOOLS = 2048


class _Function(msgspec.Struct):
    name: str
    parameters: Json | None = None


class _Tool(msgspec.Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Allowed(msgspec.Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class _Choice(msgspec.Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: _Function | None = None
    allowed_tools: _Allowed | None = None


class _Asked(msgspec.Struct):
    tools: list[_Tool]
    tool_choice: _Choice | str


class Offer(NamedTuple):
    tools: list[Json]  # Those to show the model.
    structure: StructuredOutputsParams | None
    instruction: str = ""  # What the model must be told, to choose between a call and an answer.


def offer_tools(body: ChatBody, tools: list[Json]) -> Offer:
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"There are more than {MAX_TOOLS} tools.", "tools")
    asked = convert({"tools": tools, "tool_choice": body.tool_choice}, _Asked)
    functions = [tool.function for tool in asked.tools]
    mode = asked.tool_choice
    may_repeat = body.parallel_tool_calls
    structure = body.structure()
    if isinstance(choice := mode, _Choice):
        if allowed := choice.allowed_tools:
            mode = allowed.mode
            names = {tool.function.name for tool in allowed.tools}
            tools = [tool for tool in tools if tool["function"]["name"] in names]
        elif choice.function:
            mode = "required"
            names = {choice.function.name}
            may_repeat = False
        else:
            raise RequestError("tool_choice lacks its function or allowed_tools.", "tool_choice")
        functions = [each for each in functions if each.name in names]
        if names - {each.name for each in functions}:
            raise _not_in_tools()
    if mode == "required" and not functions:
        raise _not_in_tools()
    calls: Json = {"functions": [(each.name, each.parameters) for each in functions]}
    if mode == "required":
        return Offer(tools, Form(**calls, may_repeat=may_repeat))
    is_json = structure and (structure.json is not None or structure.json_object)
    if mode == "auto" and functions and structure and is_json:
        either = Form(**vars(structure), **calls, may_repeat=may_repeat)
        return Offer(tools, either, _answer_instruction(structure))
    return Offer(tools, structure)


def with_instruction(messages: list[Json], instruction: str) -> list[Json]:
    """At the end of the system prompt, or as one."""
    first = messages[0]
    if first.get("role") in ("system", "developer") and isinstance(first.get("content"), str):
        return [first | {"content": f"{first['content']}\n\n{instruction}"}, *messages[1:]]
    return [{"role": "system", "content": instruction}, *messages]


def _answer_instruction(structure: StructuredOutputsParams) -> str:
    if structure.json is None:
        return "Give your final answer as a JSON object."
    schema = structure.json
    text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
    return f"Give your final answer as JSON that follows this schema: {text}"


def _not_in_tools() -> RequestError:
    return RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")
