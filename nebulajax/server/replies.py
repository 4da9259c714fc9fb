"""The shapes of replies, streamed and whole, for completions and chat."""

import collections
import dataclasses
import time
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.exceptions import HTTPException

from nebulajax.engine.fields import Json
from nebulajax.errors import RequestError
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.outputs import Delta, Logprobs
from nebulajax.server.schema import ChatBody, CompletionBody, GenerationBody
from nebulajax.server.text_offsets import OutputOffsets, PlacedToken, prompt_offsets
from nebulajax.text.reply_parser import CallPiece, ReplyParser

_PACKED_ITEMS = 256  # At a time, so that other threads get the GIL in between.


def _event(payload: Json) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


class Reply:
    """Turns one call's deltas into chunks. A whole reply is its chunks' choices, joined."""

    _ID = "cmpl"
    _WHOLE = "text_completion"
    _CHUNK = "text_completion"

    def __init__(
        self, body: GenerationBody, name: str, model: Checkpoint, prompts: list[list[int]]
    ) -> None:
        self._body = body
        self._model = model
        self._prompts = prompts
        self._head: Json = {
            "id": f"{self._ID}-{body.request_id or uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
        }
        self._prompt_tokens = sum(map(len, prompts))
        self._completion_tokens = 0
        self._accepted_tokens = 0
        self._rejected_tokens = 0
        self._cached_tokens: dict[int, int] = {}
        self._reasoning_tokens: dict[int, int] = {}
        self._prompt_scores: dict[int, list[msgspec.Raw]] = {}  # Encoded once for all samples.
        self._begun: set[int] = set()
        self._pieces: dict[int, list[Json]] = collections.defaultdict(list)

    @property
    def _source(self) -> Json:
        """The model, and the version of its weights once they have been updated."""
        return {key: self._head[key] for key in ("model", "weight_version") if key in self._head}

    def rename(self, name: str) -> None:
        self._head["model"] = name

    def add(self, delta: Delta) -> Json | None:
        """Returns the chunk to stream, unless the delta has nothing to show yet."""
        if delta.finish_reason == "timeout":
            raise HTTPException(504, delta.error, {"x-should-retry": "false"})
        if delta.error:
            raise RequestError(delta.error)
        if self._body.token_limit == 0:  # The prompt alone is wanted, but a request makes a token.
            nothing: Json = {"text": "", "token_ids": [], "logprobs": delta.logprobs and []}
            delta = dataclasses.replace(delta, finish_reason="length", **nothing)
        if delta.weight_version:
            self._head["weight_version"] = delta.weight_version
        index = delta.prompt_index * self._body.n + delta.index
        self._completion_tokens += len(delta.token_ids)
        self._accepted_tokens += delta.num_accepted_tokens
        self._rejected_tokens += delta.num_rejected_tokens
        if delta.index == 0:
            self._cached_tokens[delta.prompt_index] = delta.num_cached_tokens
        if delta.num_reasoning_tokens:
            self._reasoning_tokens[index] = delta.num_reasoning_tokens
        is_first = index not in self._begun
        if not (choice := self._choice(index, delta, is_first=is_first)):
            return None
        self._begun.add(index)
        choice = {"index": index, "logprobs": None, "finish_reason": delta.finish_reason} | choice
        if self._body.prompt_logprobs is not None and delta.prompt_logprobs:
            if delta.prompt_index not in self._prompt_scores:
                self._prompt_scores[delta.prompt_index] = _packed(delta.prompt_logprobs)
            choice["prompt_logprobs"] = self._prompt_scores[delta.prompt_index]
        if delta.stop_reason is not None:
            choice["stop_reason"] = delta.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if self._body.return_proposers and delta.proposers:
            choice["proposer"] = delta.proposers[0]
        if not self._body.stream:
            self._pieces[index].append(choice)
            return None
        chunk = self._head | {"object": self._CHUNK, "choices": [choice]}
        chunk |= self._once() if is_first else {}
        return chunk | self._usage() if self._body.stream_options.continuous_usage_stats else chunk

    @property
    def token_counts(self) -> dict[str, int]:
        """So far, for the access log."""
        return {
            "prompt_tokens": self._prompt_tokens,
            "cached_tokens": sum(self._cached_tokens.values()),
            "completion_tokens": self._completion_tokens,
        }

    def events(self, chunk: Json) -> bytes:
        return _event(chunk)

    def last_events(self, error: Json | None) -> bytes:
        """Clients would take a stream that just ends for a whole one, so an error is an event."""
        usage = self._head | {"object": self._CHUNK, "choices": []} | self._usage()
        last = error or (usage if self._body.stream_options.include_usage else None)
        return (_event(last) if last else b"") + b"data: [DONE]\n\n"

    def whole(self) -> Iterator[bytes]:
        """Its JSON, a choice at a time, since each may repeat a long prompt's scores."""
        head = self._head | {"object": self._WHOLE} | self._once() | self._usage()
        opening = msgspec.json.encode(head)[:-1] + b',"choices":['
        for index in sorted(self._pieces):
            choice = msgspec.json.encode(self._whole_choice(self._pieces.pop(index)))
            yield opening + choice + (b"" if self._pieces else b"]}")
            opening = b","

    def _once(self) -> Json:
        """What stands beside the choices, in a whole reply or a first chunk."""
        return {}

    def _has_news(self, delta: Delta) -> bool:
        """Beside text."""
        has_ids = self._body.return_token_ids and delta.token_ids
        return bool(delta.finish_reason or delta.logprobs or delta.prompt_logprobs or has_ids)

    def _choice(self, index: int, delta: Delta, *, is_first: bool) -> Json | None:
        raise NotImplementedError

    def _whole_choice(self, pieces: list[Json]) -> Json:
        last = {
            n: e for n, e in pieces[-1].items() if n in ("index", "finish_reason", "stop_reason")
        }
        return _join([{k: v for k, v in each.items() if k not in last} for each in pieces]) | last

    def _spelling(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._model.token_bytes(token).decode(errors="replace")

    def _usage(self) -> Json:
        reasoning_tokens = sum(self._reasoning_tokens.values())
        return {
            "usage": {
                "prompt_tokens": self._prompt_tokens,
                "completion_tokens": self._completion_tokens,
                "total_tokens": self._prompt_tokens + self._completion_tokens,
                "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
                "completion_tokens_details": {
                    "reasoning_tokens": reasoning_tokens,
                    "accepted_prediction_tokens": self._accepted_tokens,
                    "rejected_prediction_tokens": self._rejected_tokens,
                },
            }
        }


class CompletionReply(Reply):
    _body: CompletionBody

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._offsets: dict[int, OutputOffsets] = {}  # By choice.
        self._echoes: dict[int, Json] = {}  # By prompt.

    def _choice(self, index: int, delta: Delta, *, is_first: bool) -> Json | None:
        pieces = []
        if is_first and self._body.echo:
            pieces.append(self._echo(delta))
        if is_first and self._body.return_token_ids:
            pieces.append({"prompt_token_ids": self._prompts[delta.prompt_index]})
        output: Json = {"text": delta.text}
        if self._body.logprobs is not None:
            output["logprobs"] = self._logprobs(self._offsets_of(index, delta).advance(delta))
        if pieces:
            return _join([*pieces, output])
        return output if delta.text or self._has_news(delta) else None

    def _echo(self, delta: Delta) -> Json:
        """Made once for all of a prompt's samples."""
        number = delta.prompt_index
        tokenizer = self._model.tokenizer
        if number not in self._echoes:
            given = self._body.prompts[number]
            prompt = self._prompts[number]
            if not isinstance(given, str) or self._body.truncate_prompt_tokens:
                given = prompt
            is_text = isinstance(given, str)
            echo: Json = {
                "text": given if is_text else tokenizer.decode(prompt, skip_special_tokens=False)
            }
            if self._body.logprobs is not None:
                columns = (
                    prompt,
                    delta.prompt_logprobs or [],
                    prompt_offsets(tokenizer, given, prompt),
                )
                echo["logprobs"] = self._logprobs(
                    [PlacedToken(*row) for row in zip(*columns, strict=True)]
                )
            self._echoes[number] = echo
        return self._echoes[number]

    def _offsets_of(self, index: int, delta: Delta) -> OutputOffsets:
        if index not in self._offsets:
            self._offsets[index] = OutputOffsets(
                self._model.tokenizer,
                self._prompts[delta.prompt_index],
                start=len(self._echo(delta)["text"]) if self._body.echo else 0,
                skip_special_tokens=self._body.skip_special_tokens,
            )
        return self._offsets[index]

    def _logprobs(self, placed: list[PlacedToken]) -> Json:
        columns: Json = {
            "tokens": [self._spelling(token) for token, _, _ in placed],
            "token_logprobs": [scores and scores[token].logprob for token, scores, _ in placed],
            "top_logprobs": [scores and self._by_spelling(scores) for _, scores, _ in placed],
            "text_offset": [offset for _, _, offset in placed],
        }
        return {name: _packed(column) for name, column in columns.items()}

    def _by_spelling(self, scores: Logprobs) -> dict[str, float]:
        """Parts of characters all look alike. The likeliest stands for them."""
        spelled: dict[str, float] = {}
        for token in sorted(scores, key=lambda token: scores[token].rank):
            spelled.setdefault(self._spelling(token), scores[token].logprob)
        return spelled


class ChatReply(Reply):
    _ID = "chatcmpl"
    _WHOLE = "chat.completion"
    _CHUNK = "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, *arguments: Any, tools: list[Json]) -> None:
        super().__init__(*arguments)
        body = self._body
        tokenizer = self._model.tokenizer
        functions = [each["function"] for each in tools if body.tool_choice != "none"]
        self._parsers = [
            ReplyParser(
                tokenizer.markup,
                {each["name"]: each.get("parameters") for each in functions},
                is_thinking=tokenizer.is_thinking(self._prompts[0]),
                is_parallel=body.parallel_tool_calls,
            )
            for _ in range(body.n)
        ]

    def _once(self) -> Json:
        return {"prompt_token_ids": self._prompts[0]} if self._body.return_token_ids else {}

    def _choice(self, index: int, delta: Delta, *, is_first: bool) -> Json | None:
        parser = self._parsers[index]
        is_cut_off = delta.finish_reason == "length" or isinstance(delta.stop_reason, str)
        parts = parser.push(delta.text, is_last=bool(delta.finish_reason), is_cut_off=is_cut_off)
        said: Json = {"content": parts.content} if parts.content else {}
        if parts.reasoning and self._body.include_reasoning:  # Clients know it by either name.
            said["reasoning_content"] = said["reasoning"] = parts.reasoning
        if parts.calls:
            said["tool_calls"] = list(map(self._call, parts.calls))
        if not (said or self._has_news(delta)):
            return None
        # The role goes with the first text: alone, it would fake the time to first token.
        role = {"role": "assistant"} if is_first else {}
        choice: Json = {"delta": role | (said or {"content": ""})}
        if delta.logprobs is not None:
            choice["logprobs"] = {
                "content": _packed(list(map(self._logprobs, delta.token_ids, delta.logprobs)))
            }
        if delta.finish_reason == "stop" and parser.calls and parser.are_calls_whole:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _call(self, piece: CallPiece) -> Json:
        if piece.name is None:
            return {"index": piece.number, "function": {"arguments": piece.arguments}}
        head = {"index": piece.number, "id": self._model.tokenizer.markup.new_call_id()}
        function = {"name": piece.name, "arguments": piece.arguments}
        return head | {"type": "function", "function": function}

    def _whole_choice(self, pieces: list[Json]) -> Json:
        choice = super()._whole_choice(pieces)
        message = choice.pop("delta")
        if "tool_calls" in message:
            message["tool_calls"] = _whole_calls(message["tool_calls"])
        has_more = "tool_calls" in message or "reasoning" in message
        message["content"] = message.get("content") or (None if has_more else "")
        return choice | {"message": message}

    def _logprobs(self, token: int, scores: Logprobs) -> Json:
        def entry(token: int) -> Json:
            raw = list(self._model.token_bytes(token))
            return {"token": self._spelling(token), "logprob": scores[token].logprob, "bytes": raw}

        likeliest = sorted(scores, key=lambda token: scores[token].rank)[: self._body.top_logprobs]
        return entry(token) | {"top_logprobs": list(map(entry, likeliest))}


def _whole_calls(pieces: list[Json]) -> list[Json]:
    by_index = collections.defaultdict(list)
    for piece in pieces:
        by_index[piece.pop("index")].append(piece)
    return list(map(_join, by_index.values()))


def _packed(items: list[Any]) -> list[msgspec.Raw]:
    """It encodes as the list would, but takes a tenth of the memory and is not encoded again."""
    runs = (items[at : at + _PACKED_ITEMS] for at in range(0, len(items), _PACKED_ITEMS))
    return [msgspec.Raw(msgspec.json.encode(run)[1:-1]) for run in runs]


def _join(pieces: list[Any]) -> Any:
    """Strings and lists end to end, and objects field by field."""
    if isinstance(pieces[0], dict):
        names = dict.fromkeys(name for each in pieces for name in each)
        return {name: _join([each[name] for each in pieces if name in each]) for name in names}
    if isinstance(pieces[0], list):
        return [item for each in pieces for item in each]
    return None if pieces[0] is None else "".join(pieces)
