"""A worker's first message: the models that it is to load."""

from nebulajax.hardware.cards import Card
from nebulajax.models.loading.weights import Weights
from nebulajax.protocol.messages import Limits, Message, Record, Role
from nebulajax.text.grammar import Vocabulary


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
    plain_kernels: tuple[str, ...] = ()  # Those that failed their trials. The worker finds them.
    dtype: str
    kv_dtype: str | None = None  # If it is not `dtype`.
    is_exact: bool = True  # Whether a CPU's matmuls must not round their inputs.
    shards: int = 1  # The devices that it spans.
    limits: Limits
    host_pages: int
    pinned_pages: int = 0  # How many of the first of them to register with the device.
    staging_buffers: int = 2
    vocabulary: Vocabulary | None = None  # A target's, for grammars.
    source: Source | None = None
    weight_cache_bytes: int = 0  # The most that all models' packed weights may take on disk.
    compiles_behind: bool = False  # Whether it serves once its first programs are there.

    @property
    def token_bytes(self) -> int:
        return self.weights.kv_token_bytes(self.kv_dtype or self.dtype)

    @property
    def state_bytes(self) -> int:
        """Of a snapshot. A round can be rolled back whole."""
        return self.weights.spec.shard(self.shards).state_bytes(self.limits.depth + 1) * self.shards


class Start(Message, frozen=True):
    setups: list[Setup]

    @property
    def limits(self) -> dict[Role, Limits]:
        return {setup.role: setup.limits for setup in self.setups}

    @property
    def compiles_behind(self) -> bool:
        return any(setup.compiles_behind for setup in self.setups)
