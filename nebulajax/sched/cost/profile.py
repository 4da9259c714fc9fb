"""A profile: what jobs and transfers cost, for two models on one kind of device."""

import bisect
import itertools
import math
import operator
from typing import Annotated

import msgspec
from msgspec import Meta

from nebulajax.errors import ConfigError
from nebulajax.protocol.messages import Job, Role, Workload

_TOKENS = operator.attrgetter("tokens")

_Count = Annotated[int, Meta(ge=1, le=2**53)]
_Positive = Annotated[float, Meta(ge=1e-9, le=1e12)]
_NotNegative = Annotated[float, Meta(ge=0, le=1e12)]


class _Table(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    pass


class Point(_Table, frozen=True, kw_only=True):
    """One forward pass over `tokens`."""

    tokens: _Count
    ms: _Positive
    sm_percent: Annotated[float, Meta(ge=0, le=100)] | None = None
    origin: str = ""


Curve = Annotated[tuple[Point, ...], Meta(min_length=2)]


class Slowdown(_Table, frozen=True, kw_only=True):
    """Eq. D.1: how much longer a job takes beside a transfer of `mib`."""

    mib: _Positive
    restore_percent: float
    write_back_percent: float


class ModelProfile(_Table, frozen=True, kw_only=True):
    model: str
    decode: Curve  # Draft passes, or verify passes.
    prefill: Curve
    extra_draft_passes: _NotNegative = 0  # A draft job costs `depth` plus this many.
    drafts_in_one_pass: bool = False  # Or it costs one, at any depth.
    most_depth: int | None = None  # If the draft has one.
    context_token_ns: _NotNegative = 0  # Added to a pass for each token of KV that it reads.
    weight_bytes: _Count
    kv_token_bytes: _Count
    restore_gb_per_s: _Positive
    write_back_gb_per_s: _Positive
    copy_latency_ms: _NotNegative = 0
    slowdowns: tuple[Slowdown, ...] = ()

    def __post_init__(self) -> None:
        for curve in (self.decode, self.prefill):
            if any(a.tokens >= b.tokens for a, b in itertools.pairwise(curve)):
                raise ValueError("the tokens of a curve must increase")

    def job_ns(self, workload: Workload, stretch: float = 1) -> int:
        """Linear between the points, and beyond the last. A token counts as `stretch` tokens."""
        if not workload.passes:
            return 0
        before, after, share = self._between(workload.job, workload.tokens * stretch)
        pass_ms = max(before.ms + share * (after.ms - before.ms), min(before.ms, after.ms))
        passes: float = 1 if self.drafts_in_one_pass else workload.passes
        passes += self.extra_draft_passes if workload.job is Job.DRAFT else 0
        return round(passes * (pass_ms * 1e6 + workload.context * self.context_token_ns))

    def sm_activity(self, workload: Workload) -> float | None:
        """It saturates, so it is interpolated in the logarithm of the size."""
        before, after, _ = self._between(workload.job, workload.tokens)
        if before.sm_percent is None or after.sm_percent is None:
            return None
        tokens = min(max(workload.tokens, before.tokens), after.tokens)
        share = math.log(tokens / before.tokens, after.tokens / before.tokens)
        return (before.sm_percent + share * (after.sm_percent - before.sm_percent)) / 100

    def copy_ns(self, tokens: int, *, restoring: bool) -> int:
        rate = self.restore_gb_per_s if restoring else self.write_back_gb_per_s
        return (
            round(self.copy_latency_ms * 1e6 + tokens * self.kv_token_bytes / rate) if tokens else 0
        )

    def _between(self, job: Job, tokens: float) -> tuple[Point, Point, float]:
        curve = self.prefill if job is Job.PREFILL else self.decode
        at = bisect.bisect_left(curve, tokens, 1, len(curve) - 1, key=_TOKENS)
        before = curve[at - 1]
        after = curve[at]
        return before, after, max(tokens - before.tokens, 0) / (after.tokens - before.tokens)


class Profile(_Table, frozen=True, kw_only=True):
    version: int
    device: str
    memory_bytes: _Count  # Of one device, for weights and KV.
    target: ModelProfile
    draft: ModelProfile | None = None
    notes: tuple[str, ...] = ()

    def of(self, role: Role) -> ModelProfile:
        model = self.target if role is Role.TARGET else self.draft
        if model is None:
            raise ConfigError("The profile has no draft model; profile one, or use mode=plain.")
        return model
