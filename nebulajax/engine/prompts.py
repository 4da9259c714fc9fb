"""Checks a prompt with its params against the model, before any work starts."""

import dataclasses
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nebulajax.engine.grammars import Grammars
from nebulajax.errors import RequestError
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.params import SamplingParams, without_arrays
from nebulajax.text.grammar import Form, Grammar, as_lark
from nebulajax.text.tokenizer import UNBOUNDED

Prompt = str | Sequence[int] | Mapping[str, Any]


class Checked(NamedTuple):
    token_ids: list[int]
    params: SamplingParams
    grammar: Grammar
    is_chat: bool
    bad_words: Sequence[list[int]] = ()  # These two are as in `Extras`.
    allowed: bytes = b""
    seed: int = 0  # Its own, or one that was drawn for it.


def text_of(prompt: Prompt) -> str | None:
    own = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return own if isinstance(own, str) else None


class Checker:
    """For one call, in which the same params are checked once, and the same grammar compiled."""

    def __init__(self, model: Checkpoint, context: int, maker: Grammars, *, is_chat: bool) -> None:
        self._model, self._context, self._maker, self._is_chat = model, context, maker, is_chat
        self._grammars: dict[tuple[int, str], Grammar] = {}
        self._params: dict[int, Checked] = {}

    def check(self, prompt: Prompt, params: SamplingParams) -> Checked:
        if id(params) not in self._params:
            self._params[id(params)] = self._check_params(params.clone())
        checked = self._params[id(params)]
        if isinstance(prompt, Mapping):
            if unknown := prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt", "type"}:
                raise RequestError(
                    f"A prompt's {min(map(str, unknown))} is not implemented.", "prompt"
                )
            if salt := prompt.get("cache_salt"):
                checked = checked._replace(
                    params=dataclasses.replace(checked.params, cache_salt=salt)
                )
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt", ""))
        token_ids = self._token_ids(prompt, checked.params)
        checked = checked._replace(token_ids=token_ids)
        if params.structured_outputs is None:
            return checked
        key = (id(params.structured_outputs), self._reasoning_rule(token_ids))
        if key not in self._grammars:
            tokenizer = self._model.tokenizer
            form = dataclasses.replace(
                Form(**vars(params.structured_outputs)),
                before=key[1],
                call_form=tokenizer.markup.CALL_FORM,
                calls_form=tokenizer.markup.CALLS_FORM,
                before_answer=tokenizer.markup.BEFORE_ANSWER * self._is_chat,
                tag_ids=tokenizer.tag_ids,
            )
            self._grammars[key] = self._maker.make(form)
        return checked._replace(grammar=self._grammars[key])

    def _check_params(self, params: SamplingParams) -> Checked:
        model, allowed = self._model, b""
        if params.min_tokens > (most := model.sampling_defaults.get("max_tokens", UNBOUNDED)):
            message = f"min_tokens is above this engine's max_new_tokens, {most}; lower it."
            raise RequestError(message, "min_tokens")
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            check_ids(getattr(params, name) or (), model, name)
        if params.logprobs is not None or params.prompt_logprobs is not None:
            model.token_bytes(0)  # The first takes a second, and must not stall the engine.
        if params.allowed_token_ids:
            bits = np.zeros(-(-model.weights.spec.vocab_size // 32) * 32, bool)
            bits[list(params.allowed_token_ids)] = True
            allowed = np.packbits(bits, bitorder="little").tobytes()
        words = [each for word in params.bad_words or () for each in self._spellings(word)]
        return Checked([], params, Grammar(), self._is_chat, words, allowed)

    def _spellings(self, word: str) -> list[list[int]]:
        """With a space before it too, unless that is a token of its own."""
        bare, spaced = (
            self._model.tokenizer.encode(each + word.lstrip(), 2**20, add_special_tokens=False)
            for each in ("", " ")
        )
        return [each for each in [bare] + [spaced] * (spaced[-len(bare) :] != bare) if each]

    def _token_ids(self, prompt: Any, params: SamplingParams) -> list[int]:
        """They leave room for `min_tokens`, and for at least one."""
        tokenizer, kept = self._model.tokenizer, params.truncate_prompt_tokens
        prompt = without_arrays(prompt)
        if isinstance(prompt, str):
            options = {"must_fit": True, "is_truncated": bool(kept)}
            token_ids = tokenizer.encode(prompt, self._context, **options) if prompt else []
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes | dict):
            token_ids = prompt if isinstance(prompt, list) else list(prompt)
            if set(map(type, token_ids)) != {int}:
                token_ids = list(map(without_arrays, token_ids))
        else:
            raise RequestError(
                "A prompt must be a string, token ids, or a dict of either.", "prompt"
            )
        if not token_ids:
            raise RequestError("The prompt is empty; send at least one token.", "prompt")
        if kept == -1:
            wanted = params.max_tokens if (params.max_tokens or UNBOUNDED) < self._context else 1
            kept = max(self._context - max(wanted or 1, params.min_tokens), 1)
        if kept:
            token_ids = token_ids[-kept:]
        if len(token_ids) >= self._context:
            raise tokenizer.too_long(self._context, f"{len(token_ids)} tokens")
        if len(token_ids) + params.min_tokens > self._context:
            size = f"{len(token_ids)} tokens, and min_tokens asks for {params.min_tokens} more"
            raise tokenizer.too_long(self._context, size)
        check_ids(token_ids, self._model, "prompt")
        return list(map(int, token_ids))

    def _reasoning_rule(self, token_ids: list[int]) -> str:
        """In a chat, a model that has tokens for it may reason before its structured answer."""
        tokenizer = self._model.tokenizer
        markup, tags, tail = tokenizer.markup, tokenizer.tag_ids, tokenizer.tail(token_ids)
        if markup.END_THINK not in tags or not self._is_chat or tail.endswith(markup.END_THINK):
            return ""
        pause = as_lark(markup.AFTER_THINK, tags) or r"/\n{1,2}/?"
        rest = rf"/(.|\n)*/ <[{tags[markup.END_THINK]}]> {pause}"
        return rest if tail.endswith(markup.THINK) else f"({as_lark(markup.THINK, tags)} {rest})?"


def check_ids(token_ids: Iterable[Any], model: Checkpoint, name: str) -> None:
    vocab_size = model.weights.spec.vocab_size
    is_plain = isinstance(token_ids, Collection) and set(map(type, token_ids)) == {int}
    for token in (min(token_ids), max(token_ids)) if is_plain else token_ids:
        is_id = isinstance(token, int | numbers.Integral) and not isinstance(token, bool)
        if not is_id or not 0 <= token < vocab_size:
            raise RequestError(
                f"The {name} has the token {token!r:.40}; use ids from 0 to {vocab_size - 1}.", name
            )
