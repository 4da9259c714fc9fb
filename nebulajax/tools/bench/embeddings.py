"""Times sentence-transformers beside us, on the same model, texts and type."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from nebulajax.engine.llm import InternalLLM
from nebulajax.tools.bench.turns import Facts, by_turns, seconds_for

_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_QUERY = "What is this about?"


def measure_embeddings(
    llm: InternalLLM, model: str, dtype: str, texts: Sequence[str], repeats: int
) -> Facts:
    """The ratio is of the peer's time, at its best batch size. Both cut a long text off."""
    is_reranker = llm.encoders.text_models[0].is_reranker
    options: Any = {"truncate_prompt_tokens": -1, "use_tqdm": False}
    peer: Any = (CrossEncoder if is_reranker else SentenceTransformer)(
        model, model_kwargs={"dtype": dtype}
    )

    def ours() -> Any:
        if is_reranker:
            return [result.outputs.score for result in llm.score(_QUERY, texts, **options)]
        return [result.outputs.embedding for result in llm.embed(texts, **options)]

    def theirs(size: int) -> Any:
        if is_reranker:
            return peer.predict([(_QUERY, text) for text in texts], batch_size=size)
        return peer.encode(texts, batch_size=size)

    difference = float(np.abs(np.array(ours()) - theirs(1)).max())
    best = min(_BATCH_SIZES, key=lambda size: seconds_for(functools.partial(theirs, size)))
    times = by_turns({"ours": ours, "peer": functools.partial(theirs, best)}, repeats)
    return times | {
        "texts_per_s": len(texts) / times["ours_s"],
        "peers_batch_size": best,
        "largest_difference": difference,
    }
