"""The roofline of a model's largest jobs."""

from nebulajax.hardware.roofline import least_ns
from nebulajax.kv.pages import PAGE_TOKENS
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
    return rows, 1 if job is Job.DRAFT else limits.depth + 1, context


def roofline_ms(setup: Setup, job: Job, context: int) -> float:
    """For `full_batch`. Matmuls and attention run in turn, so each has its own bound.

    The exchanges between a sharded model's devices are left out.
    """
    weights, card, spec = setup.weights, setup.card, setup.weights.spec
    rows, each, context = full_batch(setup, job, context)
    table = spec.vocab_size * spec.hidden_size
    body = spec.parameters - table * (1 if spec.tied_embeddings else 2)
    sampled = rows * each if job is not Job.PREFILL else int(setup.role is Role.TARGET)
    weight_bytes = weights.stored_bytes(setup.quantization) / spec.parameters

    pairs = rows * each * (context + (each + 1) / 2)
    pass_ns = (
        least_ns(card, body * weight_bytes, 2 * body * rows * each)
        + least_ns(card, table * weight_bytes * bool(sampled), 2 * table * sampled)
        + least_ns(
            card,
            rows * (context + each) * weights.kv_token_bytes(setup.dtype),
            4 * pairs * spec.layers * spec.heads * spec.head_dim,
        )
    )
    return pass_ns / setup.shards * (setup.limits.depth if job is Job.DRAFT else 1) / 1e6
