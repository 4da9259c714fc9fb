"""Checks a prompt with its params against the model, before any work starts."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nebulajax.errors import RequestError
from nebulajax.models.checkpoint import Checkpoint
from nebulajax.params import SamplingParams
from nebulajax.text.chat import END_THINK, THINK
from nebulajax.text.grammar import make_grammar

Prompt = str | Sequence[int]

_TAIL_TOKENS = 24  # Enough for a template's opening of a turn, even byte by byte.


class Checked(NamedTuple):
    token_ids: list[int]
    params: SamplingParams
    grammar: str


class Checker:
    """For one call, in which the same grammar is compiled once."""

    def __init__(self, model: Checkpoint, context: int, *, is_chat: bool) -> None:
        self._model, self._context, self._is_chat = model, context, is_chat
        self._grammars: dict[tuple[int, str], str] = {}

    def check(self, prompt: Prompt, params: SamplingParams) -> Checked:
        token_ids = self._token_ids(prompt)
        check_ids(params.logit_bias or (), self._model, "logit_bias")
        check_ids(params.stop_token_ids or (), self._model, "stop_token_ids")
        if params.logprobs is not None or params.prompt_logprobs is not None:
            self._model.token_bytes(0)  # The first takes a second, and must not stall the engine.
        if params.structured_outputs is None:
            return Checked(token_ids, params, "")
        key = (id(params.structured_outputs), self._reasoning_rule(token_ids))
        if key not in self._grammars:
            tokens = self._model.grammar_tokens
            self._grammars[key] = make_grammar(params.structured_outputs, key[1], tokens)
        return Checked(token_ids, params, self._grammars[key])

    def _token_ids(self, prompt: Prompt) -> list[int]:
        """They leave room for at least one more."""
        if isinstance(prompt, str):
            token_ids = self._model.tokenizer.encode(prompt, self._context) if prompt else []
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes | dict):
            token_ids = list(prompt)
        else:
            raise RequestError("A prompt must be a string or a list of token ids.", "prompt")
        if not token_ids:
            raise RequestError("The prompt is empty; send at least one token.", "prompt")
        if len(token_ids) >= self._context:
            raise RequestError(
                f"The prompt has {len(token_ids)} tokens, but the context holds {self._context}, "
                "output included; shorten it, or raise max_model_len.",
                "prompt",
            )
        check_ids(token_ids, self._model, "prompt")
        return [int(token) for token in token_ids]

    def _reasoning_rule(self, token_ids: list[int]) -> str:
        """In a chat, a model that has tokens for it may reason before its structured answer."""
        start, end = map(self._model.tokenizer.tag_id, (THINK, END_THINK))
        tail = prompt_tail(token_ids, self._model)
        if start is None or end is None or not self._is_chat or tail.endswith(END_THINK):
            return ""
        rest = rf"/(.|\n)*/ <[{end}]> /\n{{1,2}}/?"
        return rest if tail.endswith(THINK) else f"(<[{start}]> {rest})?"


def prompt_tail(token_ids: list[int], model: Checkpoint) -> str:
    """It shows whether the template has already opened or closed the reasoning."""
    return model.tokenizer.decode(token_ids[-_TAIL_TOKENS:], skip_special_tokens=False).rstrip()


def check_ids(token_ids: Iterable[Any], model: Checkpoint, name: str) -> None:
    vocab_size = model.weights.spec.vocab_size
    for token in token_ids:
        is_id = isinstance(token, int | numbers.Integral) and not isinstance(token, bool)
        if not is_id or not 0 <= token < vocab_size:
            raise RequestError(
                f"The {name} has the token {token!r:.40}; use ids from 0 to {vocab_size - 1}.", name
            )
