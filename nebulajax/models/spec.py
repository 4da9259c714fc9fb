"""What a family says of a model: its layers, and with them its tensors and the state it keeps."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.head_parts import HeadSpec, Taps
from nebulajax.models.parts import Attention, DeltaNet, Experts, Mlp, Shapes, within

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
TARGET_OFFSETS = "model.d2t"  # From a head's token ids to the target's.
# These three are for `translated.py`.
PIECES = "model.pieces"
TARGET_IDS = "model.target_ids"
MOST_PIECES = 4

_WHOLE = re.compile(r"norm|\.router\.|per_layer|layer_scalar")
_DELICATE = re.compile(r"\.router\.|in_proj_[ab]\.|confidence_head")
_UNITS = {"kv_heads": "KV heads", "size": "MLP units"}


def split_axis(name: str) -> int | None:
    """The axis of a layer's matrix that is cut among devices. With None, each has all of it."""
    if _WHOLE.search(name):
        return None
    return int(name.split(".")[-2] in ("o_proj", "out_proj", "down_proj"))


def is_delicate(name: str) -> bool:
    """Whether it is small and steers the rest, so that nobody quantizes it."""
    return bool(_DELICATE.search(name))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """It has attention or a delta net, and then an MLP, experts or both."""

    attention: Attention | None = None
    delta_net: DeltaNet | None = None
    mlp: Mlp | None = None
    experts: Experts | None = None
    norms_outputs: bool = False  # Each branch has a norm after it too, as in Gemma.
    branch_scale: float = 1.0
    has_output_scale: bool = False

    @property
    def parts(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if dataclasses.is_dataclass(each)}

    def shapes(self, hidden: int) -> Shapes:
        norms = ["input", "post_attention"]
        norms += ["pre_feedforward", "post_feedforward"] * self.norms_outputs
        shapes: Shapes = {f"{name}_layernorm.weight": (hidden,) for name in norms}
        for name, part in self.parts.items():
            shapes |= within("mlp", part.shapes(hidden)) if name == "mlp" else part.shapes(hidden)
        return shapes | ({"layer_scalar": (1,)} if self.has_output_scale else {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerInputs:
    """A second, small embedding of each token for each layer, which joins by a third branch."""

    size: int
    vocab_size: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageUse:
    """How a model reads the vectors that stand for an image in its prompt."""

    deep_layers: int = 0  # A further vector is added after each of so many first layers.
    has_grid_positions: bool = False  # Each vector's position has its row and its column.
    blank_token: int = 0  # It stands for them in `LayerInputs`.
    whole_tokens: int = 0  # If an image's tokens see each other, the most that it has.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    max_positions: int
    norm_epsilon: float
    tied_embeddings: bool
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_inputs: LayerInputs | None = None
    norm_offset: float = 0.0  # What a checkpoint leaves out of its norms' weights.
    renames: tuple[tuple[str, str], ...] = ()  # Parts of our tensors' names, and a checkpoint's.
    shards: int = 1  # If it is one device's part. The layers are then that part's.
    head: HeadSpec | None = None  # If it is one.
    taps: Taps | None = None  # If a head reads it.
    target_vocab_size: int | None = None  # If it drafts for a model with another tokenizer.
    images: ImageUse | None = None  # If it is a target that may be shown any.

    def __post_init__(self) -> None:
        sizes = [("layers", len(self.layers))]
        sizes += [each for own in (self, *self._parts()) for each in vars(own).items()]
        for name, size in sizes:
            if type(size) is int and size < (name != "shares"):
                raise ConfigError(f"config.json gives it no {name}; repair it")
        for own in self.attentions:
            if own.heads % own.kv_heads:
                raise ConfigError(
                    f"its {own.heads} heads do not divide among {own.kv_heads} KV heads"
                )
        if any(each.experts and each.experts.chosen > each.experts.count for each in self.layers):
            raise ConfigError("config.json chooses more experts than it has; repair it")
        if self.is_recurrent and self.window:
            raise ConfigError("sliding windows beside recurrent layers are not implemented")

    def _parts(self) -> Iterator[Any]:
        return (part for layer in self.layers for part in layer.parts.values())

    @property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def is_recurrent(self) -> bool:
        return any(layer.delta_net for layer in self.layers)

    @property
    def window(self) -> int:
        """The widest, or 0."""
        return max((each.window or 0 for each in self.attentions), default=0)

    def with_attention(self, **changes: Any) -> "ModelSpec":
        """Each change is a value, or a list with one for each layer."""

        def changed(index: int, layer: LayerSpec) -> LayerSpec:
            own = {key: e[index] if isinstance(e, list) else e for key, e in changes.items()}
            attention = layer.attention and dataclasses.replace(layer.attention, **own)
            return dataclasses.replace(layer, attention=attention)

        return self.replace(layers=tuple(changed(*each) for each in enumerate(self.layers)))

    def with_layers(self, **changes: Any) -> "ModelSpec":
        return self.replace(layers=tuple(dataclasses.replace(e, **changes) for e in self.layers))

    def replace(self, **changes: Any) -> "ModelSpec":
        return dataclasses.replace(self, **changes)

    def for_context(self, wanted: int | None) -> "ModelSpec":
        """LongRoPE has other frequencies for long texts. Cached keys could not follow a switch."""
        ropes = [layer.attention and layer.attention.rope for layer in self.layers]
        if not (
            limits := [each.original_positions for each in ropes if each and each.long_divisors]
        ):
            return self
        if not wanted or wanted <= min(limits):
            return self.replace(max_positions=min(self.max_positions, *limits))
        ropes = [each and dataclasses.replace(each, divisors=each.long_divisors) for each in ropes]
        return self.with_attention(rope=ropes)

    def shard(self, count: int) -> "ModelSpec":
        sizes = [(name, getattr(part, name)) for part in self._parts() for name in part.DIVIDED]
        for name, size in sizes:
            if size % count:
                common = math.gcd(*(each for _, each in sizes))
                fitting = [str(each) for each in range(1, 65) if common % each == 0]
                raise ConfigError(
                    f"target_devices={count} does not divide the model's {size} "
                    f"{_UNITS.get(name, name.replace('_', ' '))}; use {', '.join(fitting)}."
                )

        def divided(part: Any) -> Any:
            return dataclasses.replace(part, **{n: getattr(part, n) // count for n in part.DIVIDED})

        layers = [
            dataclasses.replace(layer, **{name: divided(e) for name, e in layer.parts.items()})
            for layer in self.layers
        ]
        return self.replace(shards=count, layers=tuple(layers))

    @property
    def vocab_rows(self) -> int:
        return -(-self.vocab_size // self.shards)

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """One token's KV on the host: layers, each head's key and then its value, and `head_dim`.

        Where layers differ, the last two are their common divisors, and a layer takes several rows.
        """
        planes = 2 * math.gcd(*(each.kv_heads for each in self.attentions))
        unit = math.gcd(*(each.head_dim for each in self.attentions))
        rows = sum(each.token_elements for each in self.attentions) // planes // unit
        return (rows + self.feature_rows, planes, unit)

    @property
    def feature_rows(self) -> int:
        """They come last."""
        return self.taps.rows if self.taps else 0

    @property
    def image_vector_size(self) -> int:
        return (1 + self.images.deep_layers) * self.hidden_size if self.images else 0

    @property
    def block(self) -> int:
        return self.head.block if self.head else 0

    def state_bytes(self, lag: int) -> int:
        """Of one request's recurrent state."""
        nets = [layer.delta_net for layer in self.layers if layer.delta_net]
        return 4 * sum(math.prod(shape) for net in nets for shape in net.state_shapes(lag))

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    def tensor_shapes(self) -> Shapes:
        """Every weight that the model needs. `models.naming` finds each in a checkpoint."""
        return _tensor_shapes(self)


@functools.lru_cache(maxsize=8)  # Experts make tens of thousands.
def _tensor_shapes(spec: ModelSpec) -> Shapes:
    hidden = spec.hidden_size
    common = Shapes()
    shapes: Shapes = {EMBEDDING: (spec.vocab_rows, hidden), "model.norm.weight": (hidden,)}
    if not spec.tied_embeddings:
        shapes[HEAD] = (spec.vocab_rows, hidden)
    if inputs := spec.layer_inputs:
        shapes[LAYER_EMBEDDING] = (inputs.vocab_size, len(spec.layers) * inputs.size)
        shapes["model.per_layer_model_projection.weight"] = (len(spec.layers) * inputs.size, hidden)
        shapes["model.per_layer_projection_norm.weight"] = (inputs.size,)
        common["per_layer_input_gate.weight"] = (inputs.size, hidden)
        common["per_layer_projection.weight"] = (hidden, inputs.size)
        common["post_per_layer_input_norm.weight"] = (hidden,)
    for index, layer in enumerate(spec.layers):
        shapes |= within(f"model.layers.{index}", layer.shapes(hidden) | common)
    if head := spec.head:
        shapes |= dict(head.tensors)
        if size := head.draft_vocab_size:
            shapes |= {HEAD: (size, hidden), TARGET_OFFSETS: (size,)}
    if taps := spec.taps:
        shapes |= taps.shapes(hidden)
    if size := spec.target_vocab_size:
        shapes |= {PIECES: (size * MOST_PIECES,), TARGET_IDS: (spec.vocab_size,)}
    return shapes
