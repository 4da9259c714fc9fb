"""What the scheduler is built from, what it is told, and what it answers.

All times are integer nanoseconds.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from nebulajax.config import MAX_DEPTH
from nebulajax.profile import ModelProfile
from nebulajax.protocol import Command, Limits, Role, Sampling, Scored


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSlot:
    """One model on one worker."""

    limits: Limits
    profile: ModelProfile


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    policy: str  # `paper`, `resident` or `cohorts`.
    workers: tuple[Mapping[Role, ModelSlot], ...]
    host_pages: Mapping[Role, int]
    max_active_requests: int
    service_interval_ns: Mapping[Role, int]  # The paper's g.
    slack_ns: int  # The paper's Delta.
    auto_depth: bool = False  # Then `Limits.depth` is only the most.
    lookup: bool = False
    cached_pages: int = 0  # Kept in each host store for their prefixes. With 0, none is shared.
    shared_cores: bool = False  # The workers' jobs slow each other down, as on one device.


class Submit(NamedTuple):
    """`max_tokens` must leave the request within the targets' context."""

    request: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop_token_ids: frozenset[int]
    prefilled: bool = False  # For timed devices only: the host is taken to hold the prompt's KV.


class Cancel(NamedTuple):
    request: int


class Send(NamedTuple):
    worker: int
    command: Command


class Emit(msgspec.Struct, frozen=True, gc=False):
    """Newly committed tokens. `finish_reason` comes with the last of them."""

    request: int
    tokens: list[int]
    finish_reason: str | None
    cached_tokens: int = 0  # Of the prompt, which the target did not have to compute.
    queued_ns: int = 0
    scored: list[Scored] = []  # The tokens', if they were asked for.
    prompt_scored: list[Scored] = []  # With the first token.
    error: str | None = None


@dataclasses.dataclass(slots=True)
class Counters:
    rounds: int = 0
    proposed_tokens: int = 0
    accepted_tokens: int = 0
    # By place in a round: how often a proposal was verified there, and how often accepted.
    proposed_by_position: list[int] = dataclasses.field(default_factory=lambda: [0] * MAX_DEPTH)
    accepted_by_position: list[int] = dataclasses.field(default_factory=lambda: [0] * MAX_DEPTH)
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    migrations: int = 0
    preemptions: int = 0
    h2d_bytes: int = 0
    d2h_bytes: int = 0
