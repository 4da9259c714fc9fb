"""Anthropic's `/v1/messages`."""

import contextlib
import functools
import json
import re
from typing import Any, Literal

import msgspec
from starlette.routing import Route

from nebulajax.engine.fields import Json, Templated, convert
from nebulajax.server.apis.messages.blocks import PlainBlocks
from nebulajax.server.errors import HttpFailure
from nebulajax.server.item_replies import Events, Item, ItemReply, call_of, refuse
from nebulajax.server.service import Generation, Service
from nebulajax.text.arguments import is_json

# Claude Code's first line differs in each request, and so would spoil the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ERROR_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def routes(service: Service) -> list[Route]:
    def prepare(fields: Json) -> Generation:
        return service.prepare_chat(as_chat(fields), functools.partial(MessagesReply, given=fields))

    def count_tokens(fields: Json) -> Json:
        chat = convert(as_chat(fields), Templated)
        return {"input_tokens": len(chat.token_ids(service.llm))}

    return [
        service.generating_route("/v1/messages", prepare, anthropic_error),
        service.answering_route("/v1/messages/count_tokens", count_tokens),
    ]


def anthropic_error(failure: HttpFailure) -> Json:
    message = failure.message
    if failure.context_excess:  # Its agents know the error by these words.
        message = f"prompt is too long: {failure.context_excess}. {message}"
    kind = _ERROR_KINDS.get(failure.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


ERROR_SHAPES = {"/v1/messages": anthropic_error}


class _Text(msgspec.Struct, tag="text"):
    text: str


class _ImageSource(msgspec.Struct):
    data: str = ""
    url: str | None = None


class _Image(msgspec.Struct, tag="image"):
    source: _ImageSource = msgspec.field(default_factory=_ImageSource)

    @property
    def url(self) -> str | None:
        return f"data:;base64,{self.source.data}" if self.source.data else self.source.url


class _Thinking(msgspec.Struct, tag="thinking"):
    thinking: str


class _ToolUse(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image] | None = None
    is_error: bool | None = None


class _Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Image | _Thinking | _ToolUse | _ToolResult]


class _Tool(msgspec.Struct):
    name: str
    input_schema: Json
    description: str | None = None


class _Choice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _ThinkingAsked(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(msgspec.Struct):
    format: _Format | None = None
    effort: str | None = None


class _Body(msgspec.Struct):
    messages: list[_Turn]
    system: str | list[_Text] = ""
    tools: list[_Tool] = []
    tool_choice: _Choice | None = None
    stop_sequences: list[str] | None = None
    thinking: _ThinkingAsked | None = None
    output_config: _Output | None = None
    chat_template_kwargs: Json = {}


def as_chat(given: Json) -> Json:
    """Any other field passes through, to be used or named as ignored."""
    plain = PlainBlocks(given.get("messages"), given.get("tools", []))
    body = convert(given | {"messages": plain.turns, "tools": plain.tools}, _Body)
    fields = {name: each for name, each in given.items() if name not in _Body.__struct_fields__}
    fields |= dict.fromkeys(plain.passed_over, True)
    refuse(fields, mcp_servers=([],), container=())
    system = _BILLING.sub("", _joined(body.system))
    turns = [{"role": "system", "content": system}] * bool(system)
    turns += [each for turn in body.messages for each in _turns_of(turn)]
    fields |= {
        "messages": turns,
        "tools": [*map(_tool_of, body.tools)],
        "stop": body.stop_sequences,
    }
    if turns and turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]:
        fields["continue_final_message"] = True
    if choice := body.tool_choice:
        forced = {
            "any": "required",
            "tool": {"type": "function", "function": {"name": choice.name}},
        }
        fields["tool_choice"] = forced.get(choice.type, choice.type)
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    thinks = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    fields["chat_template_kwargs"] = thinks | body.chat_template_kwargs
    output = body.output_config or _Output()
    if output.format:
        fields["response_format"] = {"type": "json_schema", "schema": output.format.schema}
    unused = {"thinking.budget_tokens": body.thinking and body.thinking.budget_tokens}
    unused_too: Json = {"output_config.effort": output.effort}
    return fields | {name: each for name, each in (unused_too | unused).items() if each}


def _joined(content: str | list[Any] | None) -> str:
    if isinstance(content, list):
        return "\n".join(each.text for each in content if isinstance(each, _Text))
    return content or ""


def _content_of(content: str | list[Any] | None, opening: str = "") -> str | list[Json]:
    """A chat's parts, if it has any image."""
    blocks = content if isinstance(content, list) else []
    if not any(isinstance(block, _Image) for block in blocks):
        return opening + _joined(content)
    return [{"type": "text", "text": opening}] * bool(opening) + [
        {"type": "image_url", "image_url": block.url}
        if isinstance(block, _Image)
        else {"type": "text", "text": block.text}
        for block in blocks
        if isinstance(block, _Text | _Image)
    ]


def _tool_of(tool: _Tool) -> Json:
    described = {"description": tool.description} if tool.description else {}
    function = {"name": tool.name, **described, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def _turns_of(turn: _Turn) -> list[Json]:
    blocks = [] if isinstance(turn.content, str) else turn.content
    results = [
        {
            "role": "tool",
            "tool_call_id": each.tool_use_id,
            "content": _content_of(each.content, opening="Error: " * bool(each.is_error)),
        }
        for each in blocks
        if isinstance(each, _ToolResult)
    ]
    own: Json = {"role": turn.role, "content": _content_of(turn.content)}
    if thoughts := [each.thinking for each in blocks if isinstance(each, _Thinking)]:
        own["reasoning_content"] = "\n".join(thoughts)
    if calls := [call_of(e.id, e.name, e.input) for e in blocks if isinstance(e, _ToolUse)]:
        own["tool_calls"] = calls
    return results + [own] * (not results or len(results) < len(blocks))


class MessagesReply(ItemReply):
    def _begin(self) -> Events:
        yield {"type": "message_start", "message": self._reply()}

    def _open(self, item: Item) -> Events:
        yield {"type": "content_block_start", "index": item.number, "content_block": _block(item)}

    def _grow(self, item: Item, text: str) -> Events:
        delta = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "content": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }
        yield {"type": "content_block_delta", "index": item.number, "delta": delta[item.kind]}

    def _close(self, item: Item) -> Events:
        yield {"type": "content_block_stop", "index": item.number}

    def _end(self, error: Json | None) -> Events:
        if error:
            yield error
        else:
            yield {"type": "message_delta", "delta": self._why(), "usage": self._counts()}
            yield {"type": "message_stop"}

    def _reply(self) -> Json:
        head = {"id": f"msg_{self._head['id'].partition('-')[2]}", "type": "message"}
        head |= {"role": "assistant", **self._source}
        return (
            head | {"content": [*map(_block, self._items)], "usage": self._counts()} | self._why()
        )

    def _why(self) -> Json:
        if isinstance(sequence := self._ending.get("stop_reason"), str):
            return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        return {
            "stop_reason": reasons.get(self._ending.get("finish_reason", "")),
            "stop_sequence": None,
        }

    def _counts(self) -> Json:
        """Here the cached tokens are not among the input's."""
        cached = sum(self._cached_tokens.values())
        return {
            "input_tokens": self._prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._completion_tokens,
        }


def _block(item: Item) -> Json:
    if item.kind == "call":
        arguments = msgspec.Raw(item.text if is_json(item.text) else _finished_part(item.text))
        return {"type": "tool_use", "id": item.call_id, "name": item.name, "input": arguments}
    if item.kind == "reasoning":
        return {"type": "thinking", "thinking": item.text, "signature": ""}
    return {"type": "text", "text": item.text}


def _finished_part(arguments: str) -> str:
    """Of arguments that a limit cut off: an object of those that are complete."""
    decode = json.JSONDecoder().raw_decode
    end = 1
    with contextlib.suppress(ValueError):
        while True:
            _, after_key = decode(arguments, arguments.index('"', end))
            _, after_value = decode(arguments, after_key + len(": "))
            if after_value == len(arguments):  # A number may have gone on.
                break
            end = after_value
    return "{" + arguments[1:end] + "}"
