"""Reduces the many kinds of item in an input to messages, reasoning, calls and results."""

import json
from typing import Any

from nebulajax.engine.fields import Json
from nebulajax.text.chat.messages import UNSEEN

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_MEDIA = ("input_file", "input_audio", "input_video")
_RUNNABLE_TOOLS = ("function", "custom", "namespace")
# The calls of OpenAI's own tools that a client runs, with the field that has their arguments.
_BUILT_IN_CALLS = {
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
}


class PlainItems:
    """It leaves whatever is malformed as it is, to be refused with its place in the body."""

    def __init__(self, given: Json) -> None:
        self.passed_over: list[str] = []  # What was left out, by names for the reply's header.
        self._added_tools: list[Json] = []
        items = given.get("input")
        tools = given.get("tools", [])
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        self.items = self._plain_items(items) if isinstance(items, list) else items
        self.tools = tools + self._added_tools if isinstance(tools, list) else tools

    def _plain_items(self, items: list[Any]) -> list[Any]:
        answered = max((at for at, item in enumerate(items) if _is_the_models(item)), default=-1)
        plain: list[Any] = []
        for at, item in enumerate(items):
            plain += self._plain(item, is_new=at > answered) if isinstance(item, dict) else [item]
        return plain

    def _plain(self, item: Json, *, is_new: bool) -> list[Json]:
        """`is_new` for what the user has just sent, where a file is refused."""
        kind = item.get("type") or (
            "item_reference" if item.keys() <= {"id", "type"} else "message"
        )
        if kind == "message":
            content = _plain_parts(item.get("content"), may_skip_media=not is_new)
            return [item | {"type": kind, "content": content}]
        if kind in _RESULTS:
            return [item | {"output": _plain_parts(item.get("output"), may_skip_media=True)}]
        if kind in (*_CALLS, "reasoning") or not isinstance(kind, str):
            return [item]
        call_id = item.get("call_id") or item.get("id") or ""
        if kind in _BUILT_IN_CALLS:
            return [_call(call_id, kind.removesuffix("_call"), item.get(_BUILT_IN_CALLS[kind]))]
        if kind.removesuffix("_output") in _BUILT_IN_CALLS:
            return [_result(call_id, item.get("output") or item.get("status"))]
        if kind == "mcp_call":
            outcome = item.get("output") or item.get("error")
            return [
                _call(call_id, item.get("name"), item.get("arguments")),
                _result(call_id, outcome),
            ]
        if kind in ("additional_tools", "tool_search_output") and isinstance(
            item.get("tools"), list
        ):
            self._add_tools(item["tools"])
        else:  # The record of a hosted tool, or what only OpenAI could read or look up.
            self.passed_over.append(f"input.{kind}")
        return []

    def _add_tools(self, tools: list[Any]) -> None:
        for tool in tools:
            if isinstance(tool, dict) and tool.get("type") not in _RUNNABLE_TOOLS:
                self.passed_over.append(f"tools.{tool.get('type')}")
            else:
                self._added_tools.append(tool)


def _is_the_models(item: Any) -> bool:
    return isinstance(item, dict) and (
        item.get("role") == "assistant" or str(item.get("type")).endswith("_call")
    )


def _plain_parts(content: Any, *, may_skip_media: bool) -> Any:
    def plain(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "refusal":
            return {"type": "text", "text": part.get("refusal")}
        return {"type": "text", "text": UNSEEN} if kind in _MEDIA and may_skip_media else part

    return list(map(plain, content)) if isinstance(content, list) else content


def _call(call_id: Any, name: Any, arguments: Any) -> Json:
    return {"type": _CALLS[0], "call_id": call_id, "name": name, "arguments": _as_text(arguments)}


def _result(call_id: Any, output: Any) -> Json:
    return {"type": _RESULTS[0], "call_id": call_id, "output": _as_text(output)}


def _as_text(value: Any) -> str:
    return value or "" if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
