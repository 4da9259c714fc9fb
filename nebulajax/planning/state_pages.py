"""Sizes what a request's first pages own besides ordinary KV: a ring, or a recurrent state."""

import dataclasses
import math

import numpy as np

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.planning.models import Model
from nebulajax.protocol.steps import LAZY_SAVE_TOKENS

_LEAST_RING = 3 * LAZY_SAVE_TOKENS  # So that a request in a run can go on until it is saved.


@dataclasses.dataclass(frozen=True, kw_only=True)
class StatePages:
    """For one model, on each of a worker's devices."""

    token_bytes: int  # Of a token beyond the state pages.
    pages: int = 0  # Of one request.
    request_bytes: int = 0
    requests: int = 0  # That there is room for. Short ones take less, so more of those fit.
    state_bytes: int = 0

    @property
    def nbytes(self) -> int:
        """With the spare page's."""
        return self.request_bytes * self.requests + self.request_bytes // max(self.pages, 1)

    def within(self, nbytes: int, most: int, *, is_steady: bool) -> "StatePages":
        """If it must be steady, a small change in `nbytes` seldom changes it."""
        fitting = max(nbytes // max(self.request_bytes, 1), 1)
        fitting = 2 ** int(math.log2(fitting)) if is_steady else fitting
        return dataclasses.replace(self, requests=min(fitting, most) if self.pages else 0)


def plan_state_pages(
    model: Model, shards: int, context: int, depth: int, chunk_tokens: int
) -> StatePages:
    if not model.has_kv:
        return StatePages(token_bytes=0)
    spec = model.weights.spec.shard(shards)
    token_bytes = model.token_bytes // shards
    if state_bytes := spec.state_bytes(depth + 1):
        request_bytes = state_bytes + PAGE_TOKENS * token_bytes
        return StatePages(
            token_bytes=token_bytes, pages=1, request_bytes=request_bytes, state_bytes=state_bytes
        )
    # A ring holds a window from the start of its first page, a job's tokens, and a round to undo.
    pages = pages_for(max(spec.window + chunk_tokens + depth + 1, _LEAST_RING)) + 1
    if not spec.window or spec.head or pages >= pages_for(context):
        return StatePages(token_bytes=token_bytes)
    elements = sum(each.token_elements for each in spec.attentions if not each.window)
    elements += spec.feature_rows * math.prod(spec.kv_shape[1:])
    return StatePages(
        token_bytes=max(elements * np.dtype(model.kv_dtype).itemsize, 1),
        pages=pages,
        request_bytes=pages * PAGE_TOKENS * token_bytes,
    )
