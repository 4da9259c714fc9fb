"""Checks a prompt with its params against the model, before any work starts."""

import dataclasses
import json
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from nebulajax.engine.grammars import Grammars
from nebulajax.errors import ContextError, RequestError
from nebulajax.models.checkpoint import Checkpoint
from nebulajax.params import SamplingParams
from nebulajax.text.chat import END_THINK, END_TOOL_CALL, THINK, TOOL_CALL
from nebulajax.text.grammar import Form

Prompt = str | Sequence[int]


class Checked(NamedTuple):
    token_ids: list[int]
    params: SamplingParams
    grammar: str
    is_chat: bool


class Checker:
    """For one call, in which the same grammar is compiled once."""

    def __init__(self, model: Checkpoint, context: int, maker: Grammars, *, is_chat: bool) -> None:
        self._model, self._context, self._maker, self._is_chat = model, context, maker, is_chat
        self._grammars: dict[tuple[int, str], str] = {}

    def check(self, prompt: Prompt, params: SamplingParams) -> Checked:
        token_ids = self._token_ids(prompt)
        check_ids(params.logit_bias or (), self._model, "logit_bias")
        check_ids(params.stop_token_ids or (), self._model, "stop_token_ids")
        if params.logprobs is not None or params.prompt_logprobs is not None:
            self._model.token_bytes(0)  # The first takes a second, and must not stall the engine.
        if params.structured_outputs is None:
            return Checked(token_ids, params, "", self._is_chat)
        key = (id(params.structured_outputs), self._reasoning_rule(token_ids))
        if key not in self._grammars:
            tags = self._tag_rule(TOOL_CALL), self._tag_rule(END_TOOL_CALL)
            form = Form(**vars(params.structured_outputs))
            form = dataclasses.replace(form, before=key[1], call_tags=tags)
            self._grammars[key] = self._maker.make(form)
        return Checked(token_ids, params, self._grammars[key], self._is_chat)

    def _tag_rule(self, tag: str) -> str:
        token = self._model.tokenizer.tag_id(tag)
        return json.dumps(tag) if token is None else f"<[{token}]>"

    def _token_ids(self, prompt: Prompt) -> list[int]:
        """They leave room for at least one more."""
        if isinstance(prompt, str):
            encode = self._model.tokenizer.encode
            token_ids = encode(prompt, self._context, must_fit=True) if prompt else []
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes | dict):
            token_ids = prompt if isinstance(prompt, list) else list(prompt)
        else:
            raise RequestError("A prompt must be a string or a list of token ids.", "prompt")
        if not token_ids:
            raise RequestError("The prompt is empty; send at least one token.", "prompt")
        if len(token_ids) >= self._context:
            raise ContextError.of(self._context, f"{len(token_ids)} tokens")
        check_ids(token_ids, self._model, "prompt")
        return list(map(int, token_ids))

    def _reasoning_rule(self, token_ids: list[int]) -> str:
        """In a chat, a model that has tokens for it may reason before its structured answer."""
        start, end = map(self._model.tokenizer.tag_id, (THINK, END_THINK))
        tail = self._model.tokenizer.tail(token_ids)
        if start is None or end is None or not self._is_chat or tail.endswith(END_THINK):
            return ""
        rest = rf"/(.|\n)*/ <[{end}]> /\n{{1,2}}/?"
        return rest if tail.endswith(THINK) else f"(<[{start}]> {rest})?"


def check_ids(token_ids: Iterable[Any], model: Checkpoint, name: str) -> None:
    vocab_size = model.weights.spec.vocab_size
    is_plain = isinstance(token_ids, Collection) and set(map(type, token_ids)) == {int}
    for token in (min(token_ids), max(token_ids)) if is_plain else token_ids:
        is_id = isinstance(token, int | numbers.Integral) and not isinstance(token, bool)
        if not is_id or not 0 <= token < vocab_size:
            raise RequestError(
                f"The {name} has the token {token!r:.40}; use ids from 0 to {vocab_size - 1}.", name
            )
