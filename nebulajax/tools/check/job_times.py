"""The roofline of a model's largest jobs."""

import math

import numpy as np

from nebulajax.hardware.roofline import least_ns
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.spec import EMBEDDING, HEAD
from nebulajax.protocol.messages import Job, Role
from nebulajax.protocol.start import Setup

PAPER_CONTEXT = 128  # About what a request holds in the paper's experiment.


def full_batch(setup: Setup, job: Job, context: int) -> tuple[int, int, int]:
    """Rows, tokens in each, and their context, for the largest such job that the KV holds."""
    limits = setup.limits
    if job is Job.PREFILL:
        return 1, min(limits.prefill_tokens, limits.context), 0
    context = max(min(context, limits.context - limits.depth - 2), 0)
    rows = min(limits.batch_rows, max(limits.pages * PAGE_TOKENS // (context + PAGE_TOKENS), 1))
    if limits.state_pages:
        rows = min(
            rows, limits.state_capacity // min(limits.state_pages, context // PAGE_TOKENS + 2)
        )
    return rows, 1 if job is Job.DRAFT else limits.depth + 1, context


def state_bytes(setup: Setup, length: int) -> int:
    """What a pass reads of one request's KV and state. It writes a recurrent state too."""
    spec = setup.weights.spec
    size = np.dtype(setup.kv_dtype or setup.dtype).itemsize
    seen = [
        own.kv_heads * own.head_dim * min(length, own.window or length) for own in spec.attentions
    ]
    return 2 * size * sum(seen) + 2 * spec.state_bytes(0)


def roofline_ms(setup: Setup, job: Job, context: int) -> float:
    """For `full_batch`. Matmuls and attention run in turn, so each has its own bound.

    The exchanges between a sharded model's devices are left out.
    """
    weights = setup.weights
    card = setup.card
    spec = setup.weights.spec
    rows, each, context = full_batch(setup, job, context)
    passes = 1 if job is not Job.DRAFT or spec.block else setup.limits.depth
    each = (job is Job.DRAFT and spec.block) or each
    shapes = spec.tensor_shapes()
    names = [name for name in (EMBEDDING, HEAD) if name in shapes]
    tables = [math.prod(shapes[name]) for name in names]
    table_bytes = [weights.bytes_of(name, shapes[name]) for name in names]
    (nbytes,), parameters = weights.pass_cost([rows * each])
    sampled = rows * each if job is not Job.PREFILL else int(setup.role is Role.TARGET)

    seen = [(own, min(context + (each + 1) / 2, own.window or math.inf)) for own in spec.attentions]
    pairs = rows * each * sum(keys * own.heads * own.head_dim for own, keys in seen)
    pass_ns = (
        least_ns(card, nbytes - sum(table_bytes), 2 * (parameters - sum(tables)) * rows * each)
        + least_ns(card, table_bytes[-1] * bool(sampled), 2 * tables[-1] * sampled)
        + least_ns(card, rows * state_bytes(setup, context + each), 4 * pairs)
    )
    return pass_ns / setup.shards * passes / 1e6
