"""Checks a prompt with its params against the model, before any work starts."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nebulajax.engine.adapters import KeptAdapter
from nebulajax.engine.grammars import Grammars
from nebulajax.engine.image_prompts import ImagePrompts, PlacedImage, SeenPrompt
from nebulajax.errors import RequestError
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.params import SamplingParams, StructuredOutputsParams, without_arrays
from nebulajax.text.grammar import Form, Grammar, as_lark
from nebulajax.text.tokenizer import UNBOUNDED

Prompt = str | Sequence[int] | Mapping[str, Any]

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "multi_modal_data", "cache_salt", "type"}
_MASK_WORD_BITS = 32


class CheckedPrompt(NamedTuple):
    """A prompt that is tokenized and valid, with all that its params needed prepared."""

    token_ids: list[int]
    params: SamplingParams
    grammar: Grammar
    is_chat: bool
    bad_words: Sequence[list[int]] = ()  # These two are as in `LogitOptions`.
    allowed: bytes = b""
    prediction: Sequence[int] = ()
    seed: int = 0  # Its own, or one that was drawn for it.
    adapter: KeptAdapter | None = None
    images: Sequence[PlacedImage] = ()


def text_of(prompt: Prompt) -> str | None:
    """The prompt's text, or None if it was given as token ids."""
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


class PromptChecker:
    """Checks the prompts of one call. Params and grammars that they share are prepared once."""

    def __init__(
        self,
        model: Checkpoint,
        context: int,
        grammars: Grammars,
        images: ImagePrompts,
        *,
        is_chat: bool,
    ) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._context = context
        self._grammars = grammars
        self._images = images
        self._is_chat = is_chat
        # Both are keyed by the identity of the caller's object.
        self._checked_params: dict[int, CheckedPrompt] = {}
        self._made_grammars: dict[tuple[int, str], Grammar] = {}

    def check(self, prompt: Prompt | SeenPrompt, params: SamplingParams) -> CheckedPrompt:
        """Raises `RequestError` if the prompt or its params are invalid."""
        if id(params) not in self._checked_params:
            self._checked_params[id(params)] = self._check_params(params.clone())
        checked = self._checked_params[id(params)]

        if isinstance(prompt, Mapping):
            if unknown_keys := prompt.keys() - _PROMPT_KEYS:
                key = min(map(str, unknown_keys))
                raise RequestError(f"A prompt's {key} is not implemented.", "prompt")
            if cache_salt := prompt.get("cache_salt"):
                salted = dataclasses.replace(checked.params, cache_salt=cache_salt)
                checked = checked._replace(params=salted)
            media = prompt.get("multi_modal_data")
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt", ""))
            prompt = self._images.for_text(prompt, media, must_fit=True) if media else prompt
        if isinstance(prompt, SeenPrompt):
            checked = checked._replace(images=prompt.images)
            prompt = prompt.token_ids

        whole = self._tokenize(prompt, checked.params)
        token_ids = self._fit_to_context(whole, checked.params)
        if checked.images and len(token_ids) < len(whole):
            message = "A prompt with images cannot be truncated; drop its oldest turns."
            raise RequestError(message, "truncate_prompt_tokens")
        check_ids(token_ids, self._model, "prompt")
        checked = checked._replace(token_ids=list(map(int, token_ids)))
        if params.structured_outputs is None:
            return checked
        grammar = self._grammar_for(params.structured_outputs, checked.token_ids)
        return checked._replace(grammar=grammar)

    def _check_params(self, params: SamplingParams) -> CheckedPrompt:
        """Prepares all that does not depend on the prompt. The result has no tokens yet."""
        token_limit = self._model.sampling_defaults.get("max_tokens", UNBOUNDED)
        if params.min_tokens > token_limit:
            message = f"min_tokens is above this engine's max_new_tokens, {token_limit}; lower it."
            raise RequestError(message, "min_tokens")
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            check_ids(getattr(params, name) or (), self._model, name)
        if params.logprobs is not None or params.prompt_logprobs is not None:
            self._model.token_bytes(0)  # The first takes a second, and must not stall the engine.
        bad_words = [ids for word in params.bad_words or () for ids in self._spellings(word)]
        allowed = self._bitmask(params.allowed_token_ids) if params.allowed_token_ids else b""
        prediction = self._tokenize_prediction(params.prediction) if params.prediction else []
        return CheckedPrompt([], params, Grammar(), self._is_chat, bad_words, allowed, prediction)

    def _tokenize_prediction(self, text: str) -> list[int]:
        unusable = RequestError(
            f"prediction must be valid Unicode, of {self._context} tokens at most.", "prediction"
        )
        try:
            token_ids = self._tokenizer.encode(
                text, self._context, add_special_tokens=False, must_fit=True
            )
        except RequestError:
            raise unusable from None
        if len(token_ids) > self._context:
            raise unusable
        check_ids(token_ids, self._model, "prediction")
        return token_ids

    def _bitmask(self, token_ids: Iterable[int]) -> bytes:
        """A bit for each token of the vocabulary, in whole words."""
        words = math.ceil(self._model.weights.spec.vocab_size / _MASK_WORD_BITS)
        bits = np.zeros(words * _MASK_WORD_BITS, bool)
        bits[list(token_ids)] = True
        return np.packbits(bits, bitorder="little").tobytes()

    def _spellings(self, word: str) -> list[list[int]]:
        """A word's tokens, and those with a space before it unless that is a token of its own."""
        word = word.lstrip()
        bare = self._tokenizer.encode(word, 2**20, add_special_tokens=False)
        spaced = self._tokenizer.encode(f" {word}", 2**20, add_special_tokens=False)
        spellings = [bare]
        if spaced[-len(bare) :] != bare:
            spellings.append(spaced)
        return [token_ids for token_ids in spellings if token_ids]

    def _tokenize(self, prompt: Any, params: SamplingParams) -> list[Any]:
        """The prompt's tokens. If the caller gave them, they are not yet known to be ids."""
        prompt = without_arrays(prompt)
        if isinstance(prompt, str):
            if not prompt:
                return []
            is_truncated = bool(params.truncate_prompt_tokens)
            return self._tokenizer.encode(
                prompt, self._context, must_fit=True, is_truncated=is_truncated
            )
        if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | dict):
            message = "A prompt must be a string, token ids, or a dict of either."
            raise RequestError(message, "prompt")
        token_ids = prompt if isinstance(prompt, list) else list(prompt)
        if set(map(type, token_ids)) == {int}:
            return token_ids
        return list(map(without_arrays, token_ids))

    def _fit_to_context(self, token_ids: list[Any], params: SamplingParams) -> list[Any]:
        """Truncates the prompt if asked to. It must leave room for `min_tokens`, and for one."""
        if not token_ids:
            raise RequestError("The prompt is empty; send at least one token.", "prompt")
        if kept_tokens := self._truncated_length(params):
            token_ids = token_ids[-kept_tokens:]
        if len(token_ids) >= self._context:
            raise self._tokenizer.too_long(self._context, f"{len(token_ids)} tokens")
        if len(token_ids) + params.min_tokens > self._context:
            size = f"{len(token_ids)} tokens, and min_tokens asks for {params.min_tokens} more"
            raise self._tokenizer.too_long(self._context, size)
        return token_ids

    def _truncated_length(self, params: SamplingParams) -> int | None:
        """How many of a prompt's last tokens to keep. -1 asks for all that the output allows."""
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        output_tokens = 1
        if params.max_tokens and params.max_tokens < self._context:
            output_tokens = params.max_tokens
        return max(self._context - max(output_tokens, params.min_tokens), 1)

    def _grammar_for(self, structure: StructuredOutputsParams, token_ids: list[int]) -> Grammar:
        reasoning_rule = self._reasoning_rule(token_ids)
        key = (id(structure), reasoning_rule)
        if key not in self._made_grammars:
            markup = self._tokenizer.markup
            form = dataclasses.replace(
                Form(**vars(structure)),
                before=reasoning_rule,
                call_form=markup.CALL_FORM,
                calls_form=markup.CALLS_FORM,
                before_answer=markup.BEFORE_ANSWER if self._is_chat else "",
                tag_ids=self._tokenizer.tag_ids,
            )
            self._made_grammars[key] = self._grammars.make(form)
        return self._made_grammars[key]

    def _reasoning_rule(self, token_ids: list[int]) -> str:
        """The Lark rule for the reasoning that may come before a chat's structured answer.

        It is empty if the model has no token to end its reasoning, or the prompt has ended it.
        """
        markup = self._tokenizer.markup
        tag_ids = self._tokenizer.tag_ids
        prompt_end = self._tokenizer.tail(token_ids)
        may_reason = self._is_chat and markup.END_THINK in tag_ids
        if not may_reason or prompt_end.endswith(markup.END_THINK):
            return ""
        pause = as_lark(markup.AFTER_THINK, tag_ids) or r"/\n{1,2}/?"
        rest_of_reasoning = rf"/(.|\n)*/ <[{tag_ids[markup.END_THINK]}]> {pause}"
        if prompt_end.endswith(markup.THINK):
            return rest_of_reasoning
        return f"({as_lark(markup.THINK, tag_ids)} {rest_of_reasoning})?"


def check_ids(token_ids: Iterable[Any], model: Checkpoint, name: str) -> None:
    """Raises `RequestError` for the field `name` unless all are ids in the model's vocabulary."""
    vocab_size = model.weights.spec.vocab_size
    if isinstance(token_ids, Collection) and set(map(type, token_ids)) == {int}:
        token_ids = (min(token_ids), max(token_ids))  # Far quicker, for a long prompt.
    for token in token_ids:
        is_id = isinstance(token, int | numbers.Integral) and not isinstance(token, bool)
        if not is_id or not 0 <= token < vocab_size:
            raise RequestError(
                f"The {name} has the token {token!r:.40}; use ids from 0 to {vocab_size - 1}.", name
            )
