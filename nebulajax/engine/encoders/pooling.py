"""An engine's encoders, and the calls that embed or score texts with them."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from nebulajax.config import Config
from nebulajax.engine.encoders.queue import EncoderQueue
from nebulajax.engine.encoders.texts import TextModelClient
from nebulajax.errors import EngineError, RequestError
from nebulajax.models.encoders.pooling import Vector, normalized
from nebulajax.models.loading.checkpoint import open_tokenizer
from nebulajax.models.loading.encoder_weights import EncoderWeights
from nebulajax.params import PoolingParams
from nebulajax.planning.encoders import EncoderPlans
from nebulajax.protocol.encoding import TextJob, TowerModel
from nebulajax.text.progress import progress

ResultT = TypeVar("ResultT")

ASLEEP = "The engine is asleep; call wake_up first."


@dataclasses.dataclass(frozen=True)
class PoolingCall(Generic[ResultT]):
    """Checked work, which has yet to start."""

    model: TextModelClient
    jobs: list[TextJob]
    token_ids: list[list[int]]  # For each result.
    finish: Callable[[list[Vector]], list[ResultT]]

    def start(self) -> list[Future[Vector]]:
        return self.model.submit(self.jobs)

    def wait(self, use_tqdm: bool) -> list[ResultT]:
        futures = self.start()
        vectors = []
        try:
            with progress("Encoding", total=len(futures), disable=not use_tqdm) as bar:
                for future in futures:
                    vectors.append(future.result())
                    bar.update(1)
        finally:
            for future in futures:
                future.cancel()
        return self.finish(vectors)


class Encoders:
    """The embedding models begin to load at once, and a tower with its first image."""

    def __init__(self, plans: EncoderPlans, config: Config) -> None:
        self.is_asleep = False
        self.text_models: list[TextModelClient] = []
        client_tokenizer = config.client_tokenizer
        tokenizer = open_tokenizer(client_tokenizer) if client_tokenizer else None
        for plan in plans.pooling:
            is_main = config.runner == "pooling" and plan.process.name == config.model
            max_tokens = config.max_model_len if is_main else None
            self.text_models.append(TextModelClient(plan, max_tokens, tokenizer))
        self.tower = EncoderQueue(plans.tower) if plans.tower else None
        model = plans.tower.setup.model if plans.tower else None
        self.vision = model.vision if isinstance(model, TowerModel) else None
        self._starts = [model.queue.start() for model in self.text_models]

    def wait_until_ready(self) -> None:
        for start in self._starts:
            start.result()

    def embedding(self, inputs: Sequence[Any], params: PoolingParams) -> PoolingCall[Vector]:
        model = self.model_for("embed")
        jobs = model.jobs_for_inputs(inputs, params)

        def finish(vectors: list[Vector]) -> list[Vector]:
            return [model.embedding_of(vector, params) for vector in vectors]

        return PoolingCall(model, jobs, [job.ids for job in jobs], finish)

    def scoring(
        self, queries: Any, texts: Any, params: PoolingParams, model: TextModelClient | None = None
    ) -> PoolingCall[float]:
        """One query with each text, or each with its own. An embedding model gives cosines."""
        model = model or self.model_for("score")
        pairs = _pairs(queries, texts)
        if model.is_reranker:
            jobs = model.jobs_for_pairs(pairs, params)
            token_ids = [job.ids for job in jobs]
            return PoolingCall(
                model, jobs, token_ids, lambda vectors: [*map(model.score_of, vectors)]
            )
        distinct = list(dict.fromkeys(text for pair in pairs for text in pair))
        by_text = dict(zip(distinct, model.jobs_for_inputs(distinct, params), strict=True))

        def cosines(vectors: list[Vector]) -> list[float]:
            units = [normalized(model.embedding_of(vector, params)) for vector in vectors]
            unit_of = dict(zip(distinct, units, strict=True))
            return [float(unit_of[query] @ unit_of[text]) for query, text in pairs]

        token_ids = [by_text[query].ids + by_text[text].ids for query, text in pairs]
        return PoolingCall(model, list(by_text.values()), token_ids, cosines)

    def model_for(self, task: str) -> TextModelClient:
        """For `score`, a reranker if there is one."""
        if self.is_asleep:
            raise EngineError(ASLEEP)
        models = sorted(self.text_models, key=lambda model: not model.is_reranker)
        for model in models:
            if task == "score" or not model.is_reranker:
                return model
        option = "embedding_model" if task == "embed" else "rerank_model"
        raise RequestError(f"No model here can {task}; start the engine with {option}.", "model")

    def replace_tower(self, weights: EncoderWeights) -> Future[None]:
        """Gives the tower new weights. Its process ends, and starts again at the next image."""
        assert self.tower
        plan = self.tower.plan
        model = plan.setup.model._replace(weights=weights)
        self.tower.plan = plan._replace(setup=dataclasses.replace(plan.setup, model=model))
        return self.tower.rest()

    def fall_asleep(self) -> list[Future[None]]:
        """Each process ends once its jobs are done, and starts again with its next."""
        self.is_asleep = True
        return [queue.rest() for queue in self._queues]

    def stats(self) -> list[dict[str, Any]]:
        return [queue.stats() for queue in self._queues]

    def close(self) -> None:
        for queue in self._queues:
            queue.close()

    @property
    def _queues(self) -> list[EncoderQueue]:
        return [model.queue for model in self.text_models] + ([self.tower] if self.tower else [])


def _pairs(queries: Any, texts: Any) -> list[tuple[str, str]]:
    sides = [list(side) if isinstance(side, list | tuple) else [side] for side in (queries, texts)]
    if not all(isinstance(text, str) for side in sides for text in side):
        raise RequestError("Only strings can be scored.", "input")
    firsts, seconds = sides
    firsts = firsts * len(seconds) if len(firsts) == 1 else firsts
    if len(firsts) != len(seconds):
        message = (
            f"There are {len(firsts)} queries for {len(seconds)} texts; give one, or one each."
        )
        raise RequestError(message, "input")
    return list(zip(firsts, seconds, strict=True))
