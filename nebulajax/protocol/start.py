"""What a worker is to load: its first message, and those that change its weights or adapters."""

from collections.abc import Mapping

import msgspec

from nebulajax.hardware.cards import Card
from nebulajax.models.loading.lora import Adapter
from nebulajax.models.loading.weights import Weights
from nebulajax.protocol.messages import Limits, Message, Record, Role
from nebulajax.text.grammar import Vocabulary

# Tried on a GPU beside its kernels: each program as one CUDA graph, and direct copies of KV.
GRAPHS = "graphs"
COPIES = "copies"

# A step of a start, or loading new weights, may take so many times `job_timeout_s`.
LOAD_TIMEOUT_FACTOR = 6


class Source(Record, frozen=True, kw_only=True):
    """Where a head's features lie in the target's host store."""

    token_bytes: int
    first_byte: int
    dtype: str


class Setup(Record, frozen=True, kw_only=True):
    """One model of a worker."""

    role: Role
    weights: Weights
    card: Card
    kernels: str
    failed_trials: tuple[str, ...] = ()  # Kernels, `GRAPHS` or `COPIES`. The worker finds them.
    dtype: str
    kv_dtype: str | None = None  # If it is not `dtype`.
    is_exact: bool = True  # Whether a CPU's matmuls must not round their inputs.
    rounds_to_fp8: bool = False  # Whether a GPU may round a large batch's inputs, for FP8 weights.
    shards: int = 1  # The devices that it spans.
    limits: Limits
    host_pages: int
    pinned_pages: int = 0  # How many of the first of them to register with the device.
    staging_buffers: int = 2
    vocabulary: Vocabulary | None = None  # A target's, for grammars.
    source: Source | None = None
    adapter_places: int = 0  # A target's.
    adapter_rank: int = 0
    adapter_dtype: str = "float32"
    weight_cache_bytes: int = 0  # The most that all models' packed weights may take on disk.
    compiles_behind: bool = False  # Whether it serves once its first programs are there.

    @property
    def wants_whole_graphs(self) -> bool:
        return self.card.platform == "gpu" and GRAPHS not in self.failed_trials

    @property
    def wants_direct_copies(self) -> bool:
        """A device of several has only some heads of each token, which are no run of memory."""
        return self.pinned_pages > 0 and self.shards == 1 and COPIES not in self.failed_trials

    def having_failed(self, *trials: str) -> "Setup":
        failed = tuple(dict.fromkeys([*self.failed_trials, *trials]))
        return msgspec.structs.replace(self, failed_trials=failed)

    def with_weights(self, changed: Mapping[Role, Weights]) -> "Setup":
        """Updated weights are soon replaced, so they are not worth keeping packed."""
        if self.role not in changed:
            return self
        return msgspec.structs.replace(self, weights=changed[self.role], weight_cache_bytes=0)

    @property
    def token_bytes(self) -> int:
        return self.weights.kv_token_bytes(self.kv_dtype or self.dtype)

    @property
    def state_bytes(self) -> int:
        """Of a snapshot. A round can be rolled back whole."""
        return self.weights.spec.shard(self.shards).state_bytes(self.limits.depth + 1) * self.shards


class Start(Message, frozen=True):
    setups: list[Setup]
    weights: dict[Role, Weights] = {}  # As in `Hold`.

    @property
    def limits(self) -> dict[Role, Limits]:
        return {setup.role: setup.limits for setup in self.setups}

    @property
    def compiles_behind(self) -> bool:
        return any(setup.compiles_behind for setup in self.setups)

    @property
    def wants_whole_graphs(self) -> bool:
        return all(setup.wants_whole_graphs for setup in self.setups)

    def with_default_graphs(self) -> "Start":
        return msgspec.structs.replace(self, setups=[s.having_failed(GRAPHS) for s in self.setups])


class Hold(Message, frozen=True):
    """All that a worker is to hold from now on. It loads what differs, and answers `Held`."""

    number: int = 0
    weights: dict[Role, Weights] = {}  # Those that replace its setups'.
    adapters: list[Adapter | None] = []  # By place.


class Held(Message, frozen=True):
    number: int
    error: str = ""  # Then it still has what it had.
