"""OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole history."""

import functools
from typing import Any, Literal

import msgspec
from starlette.routing import Route

from nebulajax.engine.fields import Json, convert
from nebulajax.errors import RequestError
from nebulajax.server.apis.responses.items import PlainItems
from nebulajax.server.apis.responses.tools import (
    Tool,
    as_functions,
    custom_input,
    flat_name,
    hosted,
    offered,
)
from nebulajax.server.item_replies import Events, Item, ItemReply, call_of, refuse
from nebulajax.server.service import Generation, Service
from nebulajax.text.chat.messages import UNSEEN

_ECHOED: Json = {
    "instructions": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}
_ECHOED |= dict.fromkeys(("temperature", "top_p", "max_output_tokens", "metadata", "text"))
_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_GROWING = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


class _Part(msgspec.Struct):
    type: Literal[
        "input_text", "output_text", "text", "reasoning_text", "summary_text", "input_image"
    ]
    text: str | None = None
    image_url: str | Json | None = None

    def __post_init__(self) -> None:
        if self.text is None and self.type != "input_image":
            raise ValueError("Object missing required field `text`")


class _Message(msgspec.Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Part]


class _Reasoning(msgspec.Struct, tag="reasoning"):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


class _Call(msgspec.Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(msgspec.Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None

    @property
    def arguments(self) -> Json:
        return {"input": self.input}


class _CallOutput(msgspec.Struct, tag="function_call_output"):
    output: str | list[_Part] | None = None
    call_id: str | None = None


class _CustomOutput(_CallOutput, tag="custom_tool_call_output"):
    pass


_Item = _Message | _Reasoning | _Call | _CustomCall | _CallOutput | _CustomOutput


class _Choice(msgspec.Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    mode: str = "auto"
    tools: list[Tool] = []


class _TextAsked(msgspec.Struct):
    format: Json | None = None


class _ReasoningAsked(msgspec.Struct):
    effort: str | None = None


class _Body(msgspec.Struct):
    input: list[_Item]
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: list[Tool] = []
    tool_choice: str | _Choice = "auto"
    text: _TextAsked | None = None
    reasoning: _ReasoningAsked | None = None
    metadata: Json | None = None


def routes(service: Service) -> list[Route]:
    def prepare(fields: Json) -> Generation:
        make_reply = functools.partial(ResponsesReply, given=fields)
        return service.prepare_chat(as_chat(fields), make_reply)

    return [service.generating_route("/v1/responses", prepare)]


def as_chat(given: Json) -> Json:
    """Any other field passes through, to be used or named as ignored."""
    if given.keys() & {"previous_response_id", "conversation"}:
        message = "No response is stored here; send the earlier items in input."
        raise RequestError(message, "previous_response_id")
    plain = PlainItems(given)
    body = convert(given | {"input": plain.items, "tools": plain.tools}, _Body)
    fields = {name: each for name, each in given.items() if name not in _Body.__struct_fields__}
    refuse(fields, background=(False,), prompt=(), truncation=("disabled",), top_logprobs=(0,))
    turns: list[Json] = [{"role": "system", "content": body.instructions}] * bool(body.instructions)
    for item in body.input:
        _add(turns, item)
    choice: Any = body.tool_choice
    if isinstance(choice, _Choice):
        allowed = {"mode": choice.mode, "tools": as_functions(choice.tools)}
        kind = "allowed_tools" if choice.type == "allowed_tools" else "function"
        choice = {"type": kind, kind: allowed if choice.tools else {"name": choice.name}}
    fields |= {"messages": turns, "tools": as_functions(body.tools), "tool_choice": choice}
    fields |= {f"tools.{kind}": True for kind in hosted(body.tools)}
    fields |= dict.fromkeys(plain.passed_over, True)
    own: Json = {
        "max_completion_tokens": body.max_output_tokens,
        "response_format": body.text and body.text.format,
        "reasoning_effort": body.reasoning and body.reasoning.effort,
    }
    return fields | {name: each for name, each in own.items() if each is not None}


def _joined(content: str | list[_Part] | None) -> str:
    if isinstance(content, list):
        return "\n".join(UNSEEN if part.text is None else part.text for part in content)
    return content or ""


def _content_of(content: str | list[_Part] | None) -> str | list[Json]:
    """A chat's parts, if it has any image."""
    if not isinstance(content, list) or all(part.type != "input_image" for part in content):
        return _joined(content)
    return [
        {"type": "image_url", "image_url": part.image_url}
        if part.type == "input_image"
        else {"type": "text", "text": part.text}
        for part in content
    ]


def _add(turns: list[Json], item: _Item) -> None:
    """The assistant's reasoning, text and calls are items apart, but one turn of a chat."""
    if isinstance(item, _CallOutput):
        turns.append(
            {"role": "tool", "tool_call_id": item.call_id, "content": _content_of(item.output)}
        )
    elif isinstance(item, _Message) and item.role != "assistant":
        turns.append({"role": item.role, "content": _content_of(item.content)})
    elif not isinstance(item, _Reasoning) or item.content or item.summary:
        if not turns or turns[-1]["role"] != "assistant":
            turns.append({"role": "assistant", "content": ""})
        turn = turns[-1]
        if isinstance(item, _Call | _CustomCall):
            name = flat_name(item.name, item.namespace)
            turn.setdefault("tool_calls", []).append(call_of(item.call_id, name, item.arguments))
        elif isinstance(item, _Reasoning):
            thought = _joined(item.content or item.summary)
            turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
        else:
            turn["content"] += _joined(item.content)


class ResponsesReply(ItemReply):
    def __init__(self, *arguments: Any, tools: list[Json], given: Json) -> None:
        super().__init__(*arguments, tools=tools, given=given)
        self._offered = offered(msgspec.convert(PlainItems(given).tools, list[Tool]))

    def _begin(self) -> Events:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._reply())

    def _open(self, item: Item) -> Events:
        empty = self._item(item) | {"status": "in_progress"}
        empty |= {"content": []} if "content" in empty else {}
        yield self._event("output_item.added", output_index=item.number, item=empty)
        if item.kind != "call":
            yield self._within(item, "content_part.added", part=_part(item))

    def _grow(self, item: Item, text: str) -> Events:
        if not self._is_custom(item):
            yield self._within(item, f"{_GROWING[item.kind]}.delta", delta=text)

    def _close(self, item: Item) -> Events:
        done = f"{_GROWING[item.kind]}.done"
        if self._is_custom(item):
            text = custom_input(item.text)
            yield self._within(item, "custom_tool_call_input.delta", delta=text)
            yield self._within(item, "custom_tool_call_input.done", input=text)
        elif item.kind == "call":
            yield self._within(item, done, name=self._item(item)["name"], arguments=item.text)
        else:
            yield self._within(item, done, text=item.text)
            yield self._within(item, "content_part.done", part=_part(item))
        yield self._event("output_item.done", output_index=item.number, item=self._item(item))

    def _end(self, error: Json | None) -> Events:
        reply = self._reply()
        if error:
            own = {"code": "server_error", "message": error["error"]["message"]}
            reply |= {"status": "failed", "error": own}
        yield self._event(reply["status"], response=reply)

    def _reply(self) -> Json:
        reason = self._ending.get("finish_reason")
        usage = self._usage()["usage"]
        counts = {
            name.replace("prompt", "input").replace("completion", "output"): each
            for name, each in usage.items()
        }
        counts["input_tokens_details"] |= {"cache_write_tokens": 0}
        return {name: self._given.get(name, usual) for name, usual in _ECHOED.items()} | {
            "id": self._id("resp"),
            "object": "response",
            "created_at": self._head["created"],
            **self._source,
            "status": {None: "in_progress", "length": "incomplete"}.get(reason, "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "error": None,
            "store": False,
            "output": [*map(self._item, self._items)],
            "usage": counts if reason else None,
        }

    def _item(self, item: Item) -> Json:
        is_cut = self._ending.get("finish_reason") == "length" and item is self._items[-1]
        head = {"id": self._item_id(item), "status": "incomplete" if is_cut else "completed"}
        if item.kind == "call":
            call: Json = head | {"call_id": item.call_id, "name": item.name}
            if (own := self._offered.get(item.name)) and own.namespace:
                call |= {"name": own.tool.name, "namespace": own.namespace}
            if self._is_custom(item):
                return call | {"type": "custom_tool_call", "input": custom_input(item.text)}
            return call | {"type": "function_call", "arguments": item.text}
        if item.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": [_part(item)]}
        return head | {"type": "message", "role": "assistant", "content": [_part(item)]}

    def _is_custom(self, item: Item) -> bool:
        return item.name in self._offered and self._offered[item.name].is_custom

    def _id(self, prefix: str) -> str:
        return f"{prefix}_{self._head['id'].partition('-')[2]}"

    def _item_id(self, item: Item) -> str:
        return f"{self._id(_PREFIXES[item.kind])}{item.number}"

    def _within(self, item: Item, kind: str, **fields: Any) -> Json:
        fields |= {} if item.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, item_id=self._item_id(item), output_index=item.number, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        self._sent += 1
        return {"type": f"response.{kind}", "sequence_number": self._sent - 1, **fields}


def _part(item: Item) -> Json:
    more: Json = {"annotations": []} if item.kind == "content" else {}
    return {"type": _GROWING[item.kind], "text": item.text, **more}
