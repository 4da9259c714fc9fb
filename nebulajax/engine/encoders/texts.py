"""Checks and tokenizes texts for a model that embeds or scores them, and finishes its results."""

import numbers
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from nebulajax.engine.encoders.queue import EncoderQueue
from nebulajax.errors import ConfigError, ContextError, EngineError, RequestError
from nebulajax.models.encoders.pooling import ACTIVATIONS, Vector, normalized
from nebulajax.params import PoolingParams, without_arrays
from nebulajax.planning.encoders import PoolingPlan
from nebulajax.protocol.encoding import TextJob
from nebulajax.text.tokenizer import Tokenizer

_CHARACTERS_A_TOKEN = 32  # Far more than any ordinary text has.


class TextModelClient:
    """Its methods are safe from any thread."""

    def __init__(
        self, plan: PoolingPlan, max_tokens: int | None, client_tokenizer: Tokenizer | None
    ) -> None:
        model = plan.checkpoint
        self.name = plan.process.name
        if (max_tokens or 0) > model.max_positions:
            raise ConfigError(
                f"max_model_len={max_tokens} is beyond the {model.max_positions} positions of "
                f"{self.name}; lower it."
            )
        self.max_tokens = max_tokens or model.max_tokens
        self.is_reranker = model.score_activation is not None
        self.tokenizer = model.tokenizer
        self.queue = EncoderQueue(plan.process)
        self._model = model
        self._client_tokenizer = client_tokenizer
        self._tokenizing = threading.Lock()  # Transformers sets the truncation for each call.

    def jobs_for_inputs(self, inputs: Sequence[Any], params: PoolingParams) -> list[TextJob]:
        """Each is a text, token ids, or vLLM's dict of either."""
        if (params.dimensions or 0) > self._model.size:
            message = f"dimensions may be {self._model.size} at most for {self.name}."
            raise RequestError(message, "dimensions")
        given = [self._as_text_or_ids(item, params) for item in inputs]
        texts = [self._model.prefix + item for item in given if isinstance(item, str)]
        tokenized = iter(self._tokenize([texts], params))
        jobs = [next(tokenized) if isinstance(item, str) else TextJob(item) for item in given]
        return self._checked(jobs)

    def jobs_for_pairs(
        self, pairs: Sequence[Sequence[str]], params: PoolingParams
    ) -> list[TextJob]:
        queries = [self._model.prefix + query for query, _ in pairs]
        return self._checked(self._tokenize([queries, [text for _, text in pairs]], params))

    def submit(self, jobs: Sequence[TextJob]) -> list[Future[Vector]]:
        return self.queue.submit(jobs, [len(job.ids) for job in jobs])

    def embedding_of(self, vector: Vector, params: PoolingParams) -> Vector:
        """It is cut to its dimensions first, so that it is still of length 1."""
        vector = self._finite(vector)[: params.dimensions]
        normalizes = self._model.normalizes if params.normalize is None else params.normalize
        return normalized(vector) if normalizes else vector

    def score_of(self, vector: Vector) -> float:
        return float(ACTIVATIONS[self._model.score_activation or ""](self._finite(vector))[0])

    def _finite(self, vector: Vector) -> Vector:
        if not np.isfinite(vector).all():
            raise EngineError(f"{self.name} gave values that are not finite; check its weights.")
        return vector

    def _as_text_or_ids(self, item: Any, params: PoolingParams) -> str | list[int]:
        if isinstance(item, Mapping) and item.keys() <= {"prompt", "prompt_token_ids", "type"}:
            item = item.get("prompt_token_ids", item.get("prompt"))
        if isinstance(item := without_arrays(item), str):
            return item
        is_list = isinstance(item, list | tuple) and item
        if not is_list or not all(isinstance(i, numbers.Integral) and int(i) >= 0 for i in item):
            raise RequestError("An input must be a string, or one or more token ids.", "input")
        ids = list(map(int, item))
        if client := self._client_tokenizer:
            if max(ids) >= client.backend.get_vocab_size():
                raise RequestError(f"client_tokenizer has no token {max(ids)}.", "input")
            return client.decode(ids, skip_special_tokens=False)
        opening, closing = self._special_ids()
        has_ours = ids[: len(opening)] == opening and ids[len(ids) - len(closing) :] == closing
        adds_special_tokens = bool(opening or closing)
        if not (adds_special_tokens and has_ours) or max(ids) >= self._model.vocab_size:
            raise RequestError(
                f"Nothing shows that those token ids are from the tokenizer of {self.name}, as "
                "its special tokens would. Send text (in LangChain, with "
                "check_embedding_ctx_length=False), or name their tokenizer in client_tokenizer.",
                "input",
            )
        if (limit := self._truncation(params)) and len(ids) > limit:
            return ids[: limit - len(closing)] + closing
        return ids

    def _special_ids(self) -> tuple[list[int], list[int]]:
        """Those that the tokenizer puts before a text, and after it."""
        with self._tokenizing:
            encoded = self.tokenizer.loaded("a", return_special_tokens_mask=True)
        ids = encoded["input_ids"]
        is_special = encoded["special_tokens_mask"]
        return ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]

    def _truncation(self, params: PoolingParams) -> int | None:
        limit = params.truncate_prompt_tokens
        if limit and limit > self.max_tokens:
            message = f"truncate_prompt_tokens may be {self.max_tokens} at most, or -1 for that."
            raise RequestError(message, "truncate_prompt_tokens")
        return self.max_tokens if limit == -1 else limit

    def _tokenize(self, columns: list[list[str]], params: PoolingParams) -> list[TextJob]:
        """`columns` has the texts, or the first and the second of each pair."""
        if not columns[0]:
            return []
        limit = self._truncation(params)
        loaded = self.tokenizer.loaded
        if limit and limit <= loaded.num_special_tokens_to_add(pair=len(columns) > 1):
            message = "truncate_prompt_tokens leaves room for nothing but special tokens."
            raise RequestError(message, "truncate_prompt_tokens")
        has_types = bool(self._model.spec and self._model.spec.type_rows > 1)
        with self._tokenizing:
            encoded = loaded(
                *[list(map(self._prepared, column)) for column in columns],
                truncation=bool(limit),
                max_length=limit,
                return_attention_mask=False,
                return_token_type_ids=has_types,
                verbose=False,
            )
        types = encoded.get("token_type_ids") or [None] * len(columns[0])
        return list(map(TextJob, encoded["input_ids"], types))

    def _prepared(self, text: str) -> str:
        """Of a vast text, only as much is kept as shows that it is too long."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(
                "An input has a lone surrogate; send valid Unicode.", "input"
            ) from None
        size = _CHARACTERS_A_TOKEN * self.max_tokens
        while size < len(text):
            if (
                len(self.tokenizer.loaded.tokenize(text[:size], verbose=False))
                > 2 * self.max_tokens
            ):
                text = text[:size]
            size *= 4
        return text.lower() if self._model.lowercases else text

    def _checked(self, jobs: list[TextJob]) -> list[TextJob]:
        for index, job in enumerate(jobs):
            if len(job.ids) > self.max_tokens:
                error = ContextError(
                    f"This model's maximum context length is {self.max_tokens} tokens, but input "
                    f"{index} has {len(job.ids)} or more; shorten it, or pass "
                    "truncate_prompt_tokens=-1 to have its end cut off.",
                    "input",
                )
                error.excess = f"{len(job.ids)} tokens > {self.max_tokens} maximum"
                raise error
            if not job.ids or max(job.ids) >= self._model.vocab_size:
                raise RequestError(f"Input {index} is empty, or has an unknown token.", "input")
        return jobs
