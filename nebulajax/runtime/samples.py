"""Checks prompts, and turns each sample of one into work for the scheduler."""

import dataclasses
import hashlib
import itertools
import numbers
import secrets
from collections.abc import Callable, Iterable, Sequence

from nebulajax.errors import RequestError
from nebulajax.models.checkpoint import Checkpoint
from nebulajax.outputs import Delta
from nebulajax.params import SamplingParams
from nebulajax.protocol import Sampling
from nebulajax.runtime.text import TextStream
from nebulajax.sched.interface import Emit, Submit

Prompt = str | Sequence[int]
Deliver = Callable[[Delta | Exception], None]

_COLDEST = 1e-5  # Below this temperature, dividing by it could overflow, and sampling is greedy.

_request_ids = itertools.count()


@dataclasses.dataclass(slots=True, kw_only=True)
class Sample:
    """One output of one prompt. The scheduler sees it as a request."""

    submit: Submit
    prompt_index: int
    index: int
    text: TextStream
    deliver: Deliver

    def advance(self, emit: Emit) -> Delta:
        """Cuts the tokens short where a stop string ends."""
        tokens, reason, text = emit.tokens, emit.finish_reason, ""
        spoken = tokens[:-1] if reason == "stop" else tokens
        for count, token in enumerate(spoken, 1):
            text += self.text.push(token)
            if self.text.stopped:
                tokens = tokens[:count]
                break
        if reason:
            text += self.text.finish()
        return Delta(
            prompt_index=self.prompt_index,
            index=self.index,
            text=text,
            token_ids=tokens,
            finish_reason="stop" if self.text.stopped else reason,
            num_cached_tokens=emit.cached_tokens,
        )


def check_prompt(prompt: Prompt, model: Checkpoint, context: int) -> list[int]:
    """Its token ids, which leave room for at least one more."""
    if isinstance(prompt, str):
        token_ids = model.tokenizer.encode(prompt, context) if prompt else []
    elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes | dict):
        token_ids = list(prompt)
    else:
        raise RequestError("A prompt must be a string or a list of token ids.", "prompt")
    if not token_ids:
        raise RequestError("The prompt is empty; send at least one token.", "prompt")
    if len(token_ids) >= context:
        raise RequestError(
            f"The prompt has {len(token_ids)} tokens, but the context holds {context}, output "
            "included; shorten it, or raise max_model_len.",
            "prompt",
        )
    vocab_size = model.weights.spec.vocab_size
    for token in token_ids:
        is_id = isinstance(token, int | numbers.Integral) and not isinstance(token, bool)
        if not is_id or not 0 <= token < vocab_size:
            raise RequestError(
                f"The prompt has the token {token!r:.40}; use ids from 0 to {vocab_size - 1}.",
                "prompt",
            )
    return [int(token) for token in token_ids]


def make_samples(
    prompts: Sequence[list[int]],
    all_params: Sequence[SamplingParams],
    model: Checkpoint,
    context: int,
    deliver: Deliver,
) -> list[Sample]:
    samples = []
    for prompt_index, (prompt, params) in enumerate(zip(prompts, all_params, strict=True)):
        seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        max_tokens = min(int(params.max_tokens or context), context - len(prompt))
        eos = frozenset() if params.ignore_eos else model.eos_token_ids
        stop_token_ids = eos.union(params.stop_token_ids or ())
        for index in range(params.n):
            sampling = _sampling(params, model, seed, index)
            samples.append(
                Sample(
                    submit=Submit(next(_request_ids), prompt, max_tokens, sampling, stop_token_ids),
                    prompt_index=prompt_index,
                    index=index,
                    text=TextStream(model.tokenizer, prompt, tuple(params.stop_strings)),
                    deliver=deliver,
                )
            )
    return samples


def _sampling(params: SamplingParams, model: Checkpoint, seed: int, index: int) -> Sampling:
    def setting(name: str, default: float) -> float:
        value = getattr(params, name)
        return model.sampling_defaults.get(name, default) if value is None else value

    temperature, top_k = float(setting("temperature", 1)), int(setting("top_k", 0))
    if temperature < _COLDEST:
        return Sampling()
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return Sampling(
        temperature=temperature,
        top_k=top_k if 0 < top_k < model.weights.spec.vocab_size else 0,
        top_p=float(setting("top_p", 1)),
        key=int.from_bytes(digest, "little"),
    )
