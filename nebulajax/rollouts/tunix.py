"""Tunix's rollouts, on this engine."""

import collections
import random
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from tunix.rl.rollout import base_rollout

from nebulajax.engine.llm import LLM
from nebulajax.errors import ConfigError, RequestError
from nebulajax.models.flax_import import nnx
from nebulajax.outputs import CompletionOutput
from nebulajax.params import MAX_SAMPLES, SamplingParams


class TunixRollout(base_rollout.BaseRollout):
    """Give Tunix `rollout_engine=functools.partial(TunixRollout, model=..., **options)`.

    `model` names the checkpoint that the actor was made from, and `options` are `LLM`'s.
    """

    def __init__(
        self,
        *,
        model: str,
        rollout_actor: Any,
        tokenizer: Any,
        rollout_config: base_rollout.RolloutConfig,
        mesh: Any = None,
        **options: Any,
    ) -> None:
        self._tokenizer = tokenizer
        self._seeds = random.Random(options.get("seed", 0))
        params = nnx.state(rollout_actor, nnx.Param)
        longest = rollout_config.max_prompt_length + rollout_config.max_tokens_to_generate
        defaults = {
            "logprobs_mode": "processed_logprobs",
            "generation_config": "none",
            "max_target_batch": 64,  # Nobody reads along, so only the whole batch's time counts.
            "max_model_len": longest + 1,  # Scoring a text takes a token more.
        }
        if all(array.dtype == np.float32 for array in jax.tree.leaves(params)):
            defaults["weight_dtype"] = "float32"
        self.llm = LLM(model, **defaults | options)
        self.update_params(params)

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: base_rollout.RolloutConfig,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
        **_: Any,
    ) -> base_rollout.RolloutOutput:
        if prompt_token_ids is None:
            assert prompts is not None
            prompt_token_ids = [self._tokenize(text) for text in prompts]
        token_ids = [list(map(int, prompt)) for prompt in prompt_token_ids]
        width = rollout_config.max_prompt_length
        if (longest := max(map(len, token_ids))) > width:
            raise RequestError(f"A prompt has {longest} tokens; raise max_prompt_length={width}.")
        outputs = self._answer(token_ids, rollout_config)
        if errors := [output.error for output in outputs if output.error]:
            raise RequestError(errors[0])

        # As from Tunix's own sampler, the tokens lack the one that stopped them.
        tokens = [o.token_ids[: -1 if o.finish_reason == "stop" else None] for o in outputs]
        logprobs = [
            np.array(
                [scores[token].logprob for token, scores in zip(ids, o.logprobs, strict=False)]
            )
            for ids, o in zip(tokens, outputs, strict=True)
            if o.logprobs is not None
        ]
        padded = [[self.pad_id()] * (width - len(prompt)) + prompt for prompt in token_ids]
        return base_rollout.RolloutOutput(
            text=[self._tokenizer.decode(ids) for ids in tokens],
            logits=None,
            tokens=[np.array(ids, np.int32) for ids in tokens],
            left_padded_prompt_tokens=np.array(padded, np.int32),
            logprobs=logprobs or None,
        )

    def get_per_token_logps(
        self,
        prompt_tokens: Int[Array, "batch prompt"],
        completion_tokens: Int[Array, "batch completion"],
    ) -> Float[Array, "batch completion"]:
        """Prompts are padded on the left, and completions on the right. Padding gets 0."""
        pad_id = self.pad_id()
        prompts = [_without_padding(row, pad_id, "f") for row in np.asarray(prompt_tokens)]
        completions = [_without_padding(row, pad_id, "b") for row in np.asarray(completion_tokens)]
        texts = [prompt + tokens for prompt, tokens in zip(prompts, completions, strict=True)]
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        logprobs = np.zeros(completion_tokens.shape, np.float32)
        for row, result in enumerate(self.llm.generate(texts, params, use_tqdm=False)):
            scores = (result.prompt_logprobs or [])[len(prompts[row]) :]
            for column, (token, entries) in enumerate(zip(completions[row], scores, strict=True)):
                logprobs[row, column] = entries[token].logprob if entries else 0
        return jnp.asarray(logprobs)

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        if not jax.tree.leaves(params):  # When it offloads, Tunix hands back `model()`'s.
            return
        if filter_types and nnx.LoRAParam in filter_types:
            raise ConfigError("Tunix's LoRA is not implemented; train all the weights.")
        with jax.transfer_guard_device_to_host("allow"):  # Tunix forbids it on a CPU.
            self.llm.update_weights(params)

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """If it were the actor, Tunix would see no need to send any update."""

    def _tokenize(self, text: str) -> list[int]:
        """As Tunix's own sampler does."""
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids(start + list(self._tokenizer.encode(str(text))))

    def _answer(
        self, prompts: list[list[int]], config: base_rollout.RolloutConfig
    ) -> list[CompletionOutput]:
        """Tunix repeats a prompt to get a group of answers. As samples, they share its prefill."""
        counts = collections.Counter(map(tuple, prompts))
        groups = [
            (prompt, min(count - first, MAX_SAMPLES))
            for prompt, count in counts.items()
            for first in range(0, count, MAX_SAMPLES)
        ]
        seeds = self._seeds
        if config.seed is not None:
            seeds = random.Random(SamplingParams(seed=config.seed).seed)
        params = [_params_of(config, self.eos_id(), n, seeds.getrandbits(63)) for _, n in groups]
        results = self.llm.generate([prompt for prompt, _ in groups], params, use_tqdm=False)
        unclaimed = collections.defaultdict[tuple[int, ...], list[CompletionOutput]](list)
        for (prompt, _), result in zip(groups, results, strict=True):
            unclaimed[prompt] += result.outputs
        return [unclaimed[tuple(prompt)].pop() for prompt in prompts]


def _without_padding(row: Int[np.ndarray, " tokens"], pad_id: int, side: Any) -> list[int]:
    return (np.trim_zeros(row - pad_id, side) + pad_id).tolist()


def _params_of(
    config: base_rollout.RolloutConfig, eos_id: int, n: int, seed: int
) -> SamplingParams:
    return SamplingParams(
        max_tokens=config.max_tokens_to_generate,
        temperature=0 if config.top_p is None else config.temperature,  # As in Tunix's sampler.
        top_p=config.top_p,
        top_k=config.top_k,
        stop_token_ids=list(config.eos_tokens or [eos_id]),
        ignore_eos=True,
        logprobs=0 if config.return_logprobs else None,
        detokenize=False,
        n=n,
        seed=seed,
    )
