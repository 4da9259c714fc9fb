"""The library's entry point."""

import contextlib
import copy
import dataclasses
import itertools
import numbers
import os
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

from nebulajax import vllm_names
from nebulajax.config import Config
from nebulajax.engine.adapters import KeptAdapter
from nebulajax.engine.autoconfig import resolve_config
from nebulajax.engine.changes.gate import ChangeGate
from nebulajax.engine.cluster import connection
from nebulajax.engine.encoders.alone import resolve_pooling_config
from nebulajax.engine.encoders.pooling import Encoders
from nebulajax.engine.image_prompts import ImagePrompts, SeenPrompt
from nebulajax.engine.launcher import Launcher, LocalLauncher
from nebulajax.engine.loop import Engine
from nebulajax.engine.prompts import CheckedPrompt, Prompt, PromptChecker, check_ids, text_of
from nebulajax.engine.spare import SpareWorker
from nebulajax.engine.stream import Stream
from nebulajax.errors import ConfigError, RequestError
from nebulajax.hardware.discovery import Machine, may_have_accelerators
from nebulajax.images.sources import ImageSources
from nebulajax.inputs import LoRARequest
from nebulajax.models.loading.checkpoint import opening_each_once
from nebulajax.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from nebulajax.params import PoolingParams, SamplingParams, without_arrays
from nebulajax.planning.encoders import plan_encoders
from nebulajax.planning.plan import Planner
from nebulajax.planning.vision import eyes_of
from nebulajax.protocol.messages import Role
from nebulajax.text.chat.messages import Turn

Tools = Sequence[Mapping[str, Any]] | None
Conversation = Sequence[Turn]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """Starts the worker processes, and returns once they can serve.

    `config` is a named config or a file, and the other keywords, ours or vLLM's, override it. For a
    `model` alone, a draft, devices and a batch size are chosen. With neither, a config that fits
    the machine is picked. Any number of threads and event loops may share one LLM, and their
    requests are batched together.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        overrides = vllm_names.translate({"model": model, **options})
        is_on_cpu = overrides.get("platform") == "cpu" or not may_have_accelerators()
        with _starting(has_spare=is_on_cpu and not overrides.get("ray_address")) as spare:
            settled, machine = resolve_pooling_config(config, overrides) or resolve_config(
                config, overrides
            )
            self._start(Planner(settled), machine, spare)

    def _start(self, planner: Planner, machine: Machine, spare: SpareWorker | None = None) -> None:
        config = planner.config
        self._config = config
        self._generator: Engine | None = None
        sources = ImageSources(config.allowed_media_domains or (), config.allowed_local_media_path)
        with contextlib.ExitStack() as started:
            self._encoders = Encoders(plan_encoders(config, machine), config)
            started.callback(self._encoders.close)
            if config.runner != "pooling":
                engine = Engine(_launcher_for(planner, machine, spare), self._encoders, config)
                started.callback(engine.close)
                self._generator = engine
                self._image_prompts = ImagePrompts(engine.plan, config, eyes_of(config), sources)
            self._encoders.wait_until_ready()
            self._close = weakref.finalize(self, started.pop_all().close)
        self._request_ids = itertools.count()
        self._seeds = random.Random(config.seed)  # For the requests that bring none.

    @property
    def _engine(self) -> Engine:
        if not self._generator:
            raise RequestError(f"{self.model} does not generate; use embed or score.", "model")
        return self._generator

    @property
    def model(self) -> str:
        """The target model's id or folder."""
        return self._generator.plan.model if self._generator else self._config.model

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its output."""
        if not self._generator:
            return self._encoders.text_models[0].max_tokens
        return self._generator.plan.context

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Completes each prompt, and returns the results in order.

        A prompt is a string, a list of token ids, or a dict with `prompt` or `prompt_token_ids`.
        `sampling_params` and `lora_request` are one value, or one for each prompt. If any prompt
        is invalid, `RequestError` is raised before any work starts.
        """
        prompts = _as_batch(prompts, numbers.Integral)
        results = self._open(prompts, sampling_params, lora_request).wait(use_tqdm)
        for prompt, result in zip(prompts, results, strict=True):
            result.prompt = text_of(prompt)
        return results

    def chat(
        self,
        conversations: Conversation | Iterable[Conversation] | None = None,
        sampling_params: Params = None,
        *,
        messages: Conversation | Iterable[Conversation] | None = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """As `generate`, for lists of `{"role", "content"}` put through the chat template.

        `messages` is vLLM's name for `conversations`.
        """
        given = messages if conversations is None else conversations
        if given is None or not (conversations is None or messages is None):
            raise RequestError("Pass conversations or messages, and not both.", "messages")
        variables = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }
        stream = self.stream_chat(
            given,
            sampling_params,
            lora_request=lora_request,
            tools=tools,
            chat_template_kwargs=variables,
        )
        return stream.wait(use_tqdm)

    def stream(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        lora_request: Adapters = None,
    ) -> Stream:
        """As `generate`, but checks now and yields each `Delta` under `async for`."""
        return self._open(_as_batch(prompts, numbers.Integral), params, lora_request)

    def stream_chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: Params = None,
        *,
        lora_request: Adapters = None,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Stream:
        """As `chat`, but checks now and yields each `Delta` under `async for`."""
        variables = _variables(tools, chat_template_kwargs)

        def render(conversation: Conversation, params: SamplingParams) -> SeenPrompt:
            is_truncated = bool(params.truncate_prompt_tokens)
            return self._image_prompts.for_chat(conversation, variables, is_truncated=is_truncated)

        batch = _as_batch(conversations, Mapping)
        return self._open(batch, params, lora_request, render, is_chat=True)

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """Each text's embedding, from `embedding_model`, or from the model if it is such a one."""
        params = _pooling_params(pooling_params, truncate_prompt_tokens)
        call = self._encoders.embedding(_as_batch(prompts, numbers.Integral), params)
        return [
            EmbeddingRequestOutput(EmbeddingOutput(vector.tolist()), token_ids)
            for vector, token_ids in zip(call.wait(use_tqdm), call.token_ids, strict=True)
        ]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
    ) -> list[ScoringRequestOutput]:
        """How well each text of `data_2` answers the query in `data_1`, or its own there.

        That is a reranker's score, or with only an embedding model, the cosine of the two.
        """
        params = _pooling_params(pooling_params, truncate_prompt_tokens)
        call = self._encoders.scoring(data_1, data_2, params)
        return [
            ScoringRequestOutput(ScoringOutput(score), token_ids)
            for score, token_ids in zip(call.wait(use_tqdm), call.token_ids, strict=True)
        ]

    def tokenize(
        self,
        prompt: str | Conversation,
        *,
        add_special_tokens: bool = True,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids that `generate` would use for a string, or `chat` for a conversation."""
        tokenizer = self._engine.plan.target.tokenizer
        context = self._engine.plan.context
        if isinstance(prompt, str) and chat_template_kwargs is None:
            return tokenizer.encode(prompt, context, add_special_tokens=add_special_tokens)
        variables = _variables(tools, chat_template_kwargs)
        return self._image_prompts.for_chat(cast(Conversation, prompt), variables).token_ids

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Special tokens included."""
        token_ids = without_arrays(token_ids)
        check_ids(token_ids, self._engine.plan.target, "tokens")
        return self._engine.plan.target.tokenizer.decode(token_ids, skip_special_tokens=False)

    def get_tokenizer(self) -> Any:
        """Transformers' own. It is a copy, since padding or truncating would change it."""
        owner = self._generator.plan.target if self._generator else self._encoders.text_models[0]
        return copy.deepcopy(owner.tokenizer.loaded)

    def get_default_sampling_params(self) -> SamplingParams:
        """With the model's own settings filled in."""
        return SamplingParams(**self._engine.plan.target.sampling_defaults)

    def stats(self) -> dict[str, Any]:
        """Counters since the start, and each worker's state."""
        stats = self._generator.stats() if self._generator else {}
        return stats | {"encoders": self._encoders.stats()}

    def add_worker(self, role: str) -> int:
        """Starts another `draft` or `target` worker. Returns its index, once it serves."""
        if role not in list(Role):
            raise ConfigError(f"A worker's role is draft or target, not {role!r:.40}.")
        return self._engine.add_worker(Role(role)).result()

    def remove_worker(self, index: int) -> None:
        """Lets it finish its batches, and returns once its devices are free. No request is lost."""
        if not isinstance(index, numbers.Integral) or isinstance(index, bool):
            raise ConfigError(f"Name a worker by its index in stats(), not {index!r:.40}.")
        self._engine.remove_worker(int(index)).result()

    def update_weights(self, source: Any) -> int:
        """Replaces the target's weights on every worker, and returns their version.

        `source` is a folder of safetensors, an Orbax checkpoint, a Flax state, or a mapping of
        names to arrays. Earlier requests finish on the old weights, and later ones wait for the
        new. If it raises `ConfigError`, the old ones go on serving.
        """
        return self._engine.update_weights(source).result()

    def sleep(self, level: int = 1) -> None:
        """Lets earlier requests finish, and frees all the devices' memory. Levels are alike."""
        if level not in (1, 2):
            raise ConfigError(f"The level of sleep is 1 or 2, not {level!r:.40}.")
        self._engine.change(ChangeGate.sleep).result()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Returns when it can serve again, with the latest weights. Any `tags` wake all of it."""
        self._engine.change(ChangeGate.wake_up).result()

    def is_sleeping(self) -> bool:
        return self._engine.is_asleep

    def reset_prefix_cache(self) -> bool:
        """No later request reuses the KV of an earlier one. It always succeeds."""
        self._engine.change(ChangeGate.reset_prefix_cache).result()
        return True

    def close(self) -> None:
        """Ends the workers, as leaving a `with` block or exiting does."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(
        self,
        items: list[Any],
        params: Params,
        lora_request: Adapters = None,
        render: Callable[[Any, SamplingParams], SeenPrompt] | None = None,
        *,
        is_chat: bool = False,
    ) -> Stream:
        """Checks every item with its params. `render` turns an item into its prompt."""
        self._engine.check_running()
        plan = self._engine.plan
        prompts = []
        checker = PromptChecker(
            plan.target, plan.context, self._engine.grammars, self._image_prompts, is_chat=is_chat
        )
        pairs = zip(items, _one_each(params, len(items)), strict=True)
        for index, (item, item_params) in enumerate(pairs):
            try:
                prompt = render(item, item_params) if render else item
                prompts.append(checker.check(prompt, item_params))
            except RequestError as error:
                if len(items) > 1:
                    error.args = (f"Prompt {index}: {error}",)
                raise
        adapters = self._adapters_for(lora_request, len(prompts))
        seeded = [
            self._with_a_seed(prompt)._replace(adapter=adapter)
            for prompt, adapter in zip(prompts, adapters, strict=True)
        ]
        return Stream(self, self._engine, seeded, [str(next(self._request_ids)) for _ in prompts])

    def _adapters_for(self, given: Adapters, count: int) -> list[KeptAdapter | None]:
        requests = list(given) if isinstance(given, list | tuple) else [given] * count
        if len(requests) != count:
            message = f"lora_request must be one LoRARequest, or a list of {count}."
            raise RequestError(message, "lora_request")
        distinct: dict[int, Any] = {id(request): request for request in requests}
        opened = {key: self._engine.adapters.for_request(one) for key, one in distinct.items()}
        return [opened[id(request)] for request in requests]

    def _with_a_seed(self, checked: CheckedPrompt) -> CheckedPrompt:
        seed = checked.params.seed
        return checked._replace(seed=self._seeds.getrandbits(64) if seed in (None, -1) else seed)


class InternalLLM(LLM):
    """For our own server and tools. What it adds is no part of the public interface."""

    @classmethod
    def from_config(cls, config: Config, machine: Machine) -> Self:
        """Starts with a config that is settled already, so nothing more is chosen."""
        llm = cls.__new__(cls)
        with _starting(has_spare=config.platform == "cpu" and not config.ray_address) as spare:
            llm._start(Planner(config), machine, spare)  # noqa: SLF001
        return llm

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def generates(self) -> bool:
        return self._generator is not None

    @property
    def encoders(self) -> Encoders:
        return self._encoders

    @property
    def image_prompts(self) -> ImagePrompts:
        return self._image_prompts

    def open_chat(self, prompt: SeenPrompt, params: SamplingParams) -> Stream:
        """As `stream_chat`, for a conversation that is tokenized already."""
        return self._open([prompt], params, is_chat=True)


def _launcher_for(planner: Planner, machine: Machine, spare: SpareWorker | None) -> Launcher:
    if not (address := planner.config.ray_address):
        return LocalLauncher(planner, machine, spare)
    planner = planner.pinned()
    connection.connect(address)
    from nebulajax.engine.cluster.launcher import RayLauncher  # Ray is optional.

    return RayLauncher(planner)


@contextlib.contextmanager
def _starting(*, has_spare: bool) -> Iterator[SpareWorker | None]:
    """Spares a start from waiting for a worker's imports, and from opening a model twice."""
    spare = contextlib.closing(SpareWorker()) if has_spare else contextlib.nullcontext()
    with spare as worker, opening_each_once():
        yield worker


def _pooling_params(given: PoolingParams | None, truncation: int | None) -> PoolingParams:
    if not isinstance(params := given or PoolingParams(), PoolingParams):
        raise RequestError("pooling_params must be one PoolingParams.", "pooling_params")
    if truncation is None:
        return params
    return dataclasses.replace(params, truncate_prompt_tokens=truncation)


def _variables(tools: Tools, chat_template_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    return {**(chat_template_kwargs or {}), **({"tools": tools} if tools else {})}


def _as_batch(items: Any, part: type) -> list[Any]:
    """Tells a batch from a single prompt or conversation, which is a list of `part`."""
    items = without_arrays(items)
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        return [items]
    items = list(items)
    return [items] if items and isinstance(items[0], part) else items


def _one_each(params: Params, count: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    is_list = isinstance(params, Sequence) and all(isinstance(p, SamplingParams) for p in params)
    if not is_list or len(params) != count:
        raise RequestError(f"params must be one SamplingParams, or a list of {count}.")
    return list(params)
