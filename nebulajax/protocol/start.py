"""A worker's first message: the models that it is to load."""

from nebulajax.hardware.cards import Card
from nebulajax.models.weights import Weights
from nebulajax.protocol.messages import Limits, Message, Record, Role
from nebulajax.text.grammar import Vocabulary


class Setup(Record, frozen=True, kw_only=True):
    """One model of a worker."""

    role: Role
    weights: Weights
    card: Card
    kernels: str
    dtype: str
    quantization: str = "none"
    shards: int = 1  # The devices that it spans.
    limits: Limits
    host_pages: int
    pinned_pages: int = 0  # How many of the first of them to register with the device.
    staging_buffers: int = 2  # For each bank.
    vocabulary: Vocabulary | None = None  # A target's, for grammars.


class Start(Message, frozen=True):
    setups: list[Setup]
