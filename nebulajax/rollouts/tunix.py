"""Tunix's rollouts, on this engine."""

import random
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from tunix.rl import common
from tunix.rl.rollout import base_rollout

from nebulajax.engine.llm import LLM
from nebulajax.errors import RequestError
from nebulajax.models.flax_import import nnx
from nebulajax.params import SamplingParams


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
        self._actor = rollout_actor
        self._tokenizer = tokenizer
        self._seeds = random.Random(options.get("seed", 0))
        params = nnx.state(rollout_actor, nnx.Param)
        defaults = {
            "logprobs_mode": "processed_logprobs",
            "generation_config": "none",
            "max_model_len": rollout_config.max_prompt_length
            + rollout_config.max_tokens_to_generate,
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
        given = map(self._tokenize, prompts or ()) if prompt_token_ids is None else prompt_token_ids
        token_ids = [list(map(int, prompt)) for prompt in given]
        width = rollout_config.max_prompt_length
        if (longest := max(map(len, token_ids))) > width:
            raise RequestError(f"A prompt has {longest} tokens; raise max_prompt_length={width}.")
        params = self._params_for(rollout_config, len(token_ids))
        outputs = [r.outputs[0] for r in self.llm.generate(token_ids, params, use_tqdm=False)]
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
        return common.compute_per_token_logps(
            *nnx.split(self._actor),
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            pad_id=self.pad_id(),
            eos_id=self.eos_id(),
        )

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        nnx.update(self._actor, params)
        with jax.transfer_guard_device_to_host("allow"):  # Tunix forbids it on a CPU.
            self.llm.update_weights(nnx.state(self._actor, nnx.Param))

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> Any:
        return self._actor

    def _tokenize(self, text: str) -> list[int]:
        """As Tunix's own sampler does."""
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids(start + list(self._tokenizer.encode(text)))

    def _params_for(self, config: base_rollout.RolloutConfig, count: int) -> list[SamplingParams]:
        """Each has its own seed, since Tunix repeats a prompt to get a group of answers."""
        seeds = self._seeds
        if config.seed is not None:
            seeds = random.Random(SamplingParams(seed=config.seed).seed)
        return [
            SamplingParams(
                max_tokens=config.max_tokens_to_generate,
                # Tunix's sampler is greedy with no `top_p`.
                temperature=0 if config.top_p is None else config.temperature,
                top_p=config.top_p,
                top_k=config.top_k,
                stop_token_ids=list(config.eos_tokens or [self.eos_id()]),
                ignore_eos=True,
                logprobs=0 if config.return_logprobs else None,
                detokenize=False,
                seed=seeds.getrandbits(63),
            )
            for _ in range(count)
        ]
