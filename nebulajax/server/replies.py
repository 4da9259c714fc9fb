"""The shapes of replies, streamed and whole, for completions and chat."""

import collections
import dataclasses
import time
import uuid
from collections.abc import Sequence
from typing import Any

from starlette.exceptions import HTTPException

from nebulajax.engine.prompts import prompt_tail
from nebulajax.errors import RequestError
from nebulajax.models.checkpoint import Checkpoint
from nebulajax.outputs import Delta, Logprobs
from nebulajax.server.schema import ChatBody, CompletionBody, GenerationBody, Json
from nebulajax.text.chat import THINK
from nebulajax.text.reply_parser import ReplyParser


def error_body(message: str, status: int, param: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, kind)
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


class Reply:
    """Turns one call's deltas into chunks. A whole reply is its chunks' choices, joined."""

    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, body: GenerationBody, name: str, model: Checkpoint, prompts: list[list[int]]
    ) -> None:
        self._body, self._model, self._prompts = body, model, prompts
        self._head = {
            "id": f"{self._ID}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
        }
        self._prompt_tokens, self._completion_tokens = sum(map(len, prompts)), 0
        self._cached_tokens: dict[int, int] = {}
        self._begun: set[int] = set()
        self._pieces: dict[int, list[Json]] = collections.defaultdict(list)

    def add(self, delta: Delta) -> Json | None:
        """Returns the chunk to stream, unless the delta has nothing to show yet."""
        if delta.finish_reason == "timeout":
            raise HTTPException(504, delta.error)
        if delta.error:
            raise RequestError(delta.error)
        if self._body.token_limit == 0:  # The prompt alone is wanted, but a request makes a token.
            nothing: Json = {"text": "", "token_ids": [], "logprobs": delta.logprobs and []}
            delta = dataclasses.replace(delta, finish_reason="length", **nothing)
        index = delta.prompt_index * self._body.n + delta.index
        self._completion_tokens += len(delta.token_ids)
        if delta.index == 0:
            self._cached_tokens[delta.prompt_index] = delta.num_cached_tokens
        if not (choice := self._choice(index, delta, is_first=index not in self._begun)):
            return None
        self._begun.add(index)
        choice = {"index": index, "logprobs": None, "finish_reason": delta.finish_reason} | choice
        if self._body.prompt_logprobs is not None and delta.prompt_logprobs:
            choice["prompt_logprobs"] = delta.prompt_logprobs
        if not self._body.stream:
            self._pieces[index].append(choice)
            return None
        chunk = self._head | {"object": self._CHUNK, "choices": [choice]}
        return chunk | self._usage() if self._body.stream_options.continuous_usage_stats else chunk

    def usage_chunk(self) -> Json:
        return self._head | {"object": self._CHUNK, "choices": []} | self._usage()

    def whole(self) -> Json:
        choices = [self._whole_choice(self._pieces[index]) for index in sorted(self._pieces)]
        return self._head | {"object": self._WHOLE, "choices": choices} | self._usage()

    def _choice(self, index: int, delta: Delta, *, is_first: bool) -> Json | None:
        raise NotImplementedError

    def _whole_choice(self, pieces: list[Json]) -> Json:
        last = {name: pieces[-1][name] for name in ("index", "finish_reason")}
        return _join([{k: v for k, v in each.items() if k not in last} for each in pieces]) | last

    def _spelling(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._model.token_bytes(token).decode(errors="replace")

    def _usage(self) -> Json:
        return {
            "usage": {
                "prompt_tokens": self._prompt_tokens,
                "completion_tokens": self._completion_tokens,
                "total_tokens": self._prompt_tokens + self._completion_tokens,
                "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
            }
        }


class CompletionReply(Reply):
    _body: CompletionBody

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._offsets: dict[int, int] = collections.defaultdict(int)

    def _choice(self, index: int, delta: Delta, *, is_first: bool) -> Json | None:
        text, tokens = delta.text, delta.token_ids
        scores: list[Logprobs | None] = [*(delta.logprobs or ())]
        if is_first and self._body.echo:
            given = self._body.prompts[delta.prompt_index]
            prompt = self._prompts[delta.prompt_index]
            if not isinstance(given, str):
                given = self._model.tokenizer.decode(prompt, skip_special_tokens=False)
            text, tokens = given + text, prompt + tokens
            scores = (delta.prompt_logprobs or []) + scores
        if self._body.logprobs is not None:
            return {"text": text, "logprobs": self._logprobs(index, tokens, scores)}
        return {"text": text} if text or delta.finish_reason or delta.prompt_logprobs else None

    def _logprobs(self, index: int, tokens: list[int], scores: Sequence[Logprobs | None]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            # Characters, by their first bytes, since one may be split across tokens.
            self._offsets[index] += sum(byte >> 6 != 2 for byte in self._model.token_bytes(token))
        pairs = list(zip(tokens, scores, strict=True))
        return {
            "tokens": list(map(self._spelling, tokens)),
            "token_logprobs": [own and own[token].logprob for token, own in pairs],
            "top_logprobs": [own and self._by_spelling(own) for own in scores],
            "text_offset": offsets,
        }

    def _by_spelling(self, scores: Logprobs) -> dict[str, float]:
        """Parts of characters all look alike. The likeliest stands for them."""
        spelled: dict[str, float] = {}
        for token in sorted(scores, key=lambda token: scores[token].rank):
            spelled.setdefault(self._spelling(token), scores[token].logprob)
        return spelled


class ChatReply(Reply):
    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, *arguments: Any, has_tools: bool) -> None:
        super().__init__(*arguments)
        is_thinking = prompt_tail(self._prompts[0], self._model).endswith(THINK)
        most_calls = None if self._body.parallel_tool_calls else 1
        if not has_tools or self._body.tool_choice == "none":
            most_calls = 0
        self._parsers = [
            ReplyParser(is_thinking=is_thinking, most_calls=most_calls) for _ in range(self._body.n)
        ]
        self._calls = [0] * self._body.n

    def _choice(self, index: int, delta: Delta, *, is_first: bool) -> Json | None:
        parts = self._parsers[index].push(delta.text, is_last=bool(delta.finish_reason))
        said: Json = {"content": parts.content} if parts.content else {}
        if parts.reasoning:  # Clients know it by either name.
            said["reasoning_content"] = said["reasoning"] = parts.reasoning
        for call in parts.calls:
            function = {"name": call.name, "arguments": bytes(call.arguments).decode()}
            head = {"index": self._calls[index], "id": f"call_{uuid.uuid4().hex[:24]}"}
            said.setdefault("tool_calls", []).append(
                head | {"type": "function", "function": function}
            )
            self._calls[index] += 1
        if not (said or delta.finish_reason or delta.logprobs or delta.prompt_logprobs):
            return None
        # The role goes with the first text: alone, it would fake the time to first token.
        role = {"role": "assistant"} if is_first else {}
        choice: Json = {"delta": role | (said or {"content": ""})}
        if delta.logprobs is not None:
            choice["logprobs"] = {
                "content": list(map(self._logprobs, delta.token_ids, delta.logprobs))
            }
        if delta.finish_reason == "stop" and self._calls[index]:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _whole_choice(self, pieces: list[Json]) -> Json:
        choice = super()._whole_choice(pieces)
        message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        has_more = "tool_calls" in message or "reasoning" in message
        message["content"] = message.get("content") or (None if has_more else "")
        return choice | {"message": message}

    def _logprobs(self, token: int, scores: Logprobs) -> Json:
        def entry(token: int) -> Json:
            raw = list(self._model.token_bytes(token))
            return {"token": self._spelling(token), "logprob": scores[token].logprob, "bytes": raw}

        likeliest = sorted(scores, key=lambda token: scores[token].rank)[: self._body.top_logprobs]
        return entry(token) | {"top_logprobs": list(map(entry, likeliest))}


def _join(pieces: list[Any]) -> Any:
    """Strings and lists end to end, and objects field by field."""
    if isinstance(pieces[0], dict):
        names = dict.fromkeys(name for each in pieces for name in each)
        return {name: _join([each[name] for each in pieces if name in each]) for name in names}
    if isinstance(pieces[0], list):
        return [item for each in pieces for item in each]
    return None if pieces[0] is None else "".join(pieces)
