"""What a family of models that see must say, and the parts that several of them share."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.models.encoders.inputs import Patches, in_groups
from nebulajax.models.encoders.spec import (
    Naming,
    StackSpec,
    TowerSpec,
    activation_named,
    in_layers,
    plain_attention,
)
from nebulajax.models.parts import Shapes
from nebulajax.models.spec import ImageUse, ModelSpec
from nebulajax.text.transformers_import import load_transformers

Settings = dict[str, Any]


class TokenRun(NamedTuple):
    """Consecutive tokens that stand for an image, or for one of its tiles."""

    tokens: int
    columns: int = 0  # As in `ImageSpan`.


Layout = list[str | TokenRun]  # What takes the place of an image in a prompt.


class Mmproj(NamedTuple):
    """The header of a GGUF file that has a tower."""

    metadata: Mapping[str, Any]
    shapes: Shapes

    def setting(self, key: str, default: Any = None) -> Any:
        if (value := self.metadata.get(f"clip.vision.{key}", default)) is None:
            raise ConfigError(f"its metadata lacks clip.vision.{key}; convert it again")
        return value

    def siglip_config(self) -> Settings:
        return {
            "hidden_size": self.setting("embedding_length"),
            "intermediate_size": self.setting("feed_forward_length"),
            "num_hidden_layers": self.setting("block_count"),
            "num_attention_heads": self.setting("attention.head_count"),
            "layer_norm_eps": self.setting("attention.layer_norm_epsilon"),
            "image_size": self.setting("image_size"),
            "patch_size": self.setting("patch_size"),
            "hidden_act": "gelu_pytorch_tanh",
        }

    def normalization(self) -> Settings:
        return {name: self.setting(name) for name in ("image_mean", "image_std")}


@dataclasses.dataclass(frozen=True)
class Vision(abc.ABC):
    """How one model sees. A family's file has a subclass."""

    config: Settings  # Transformers', with its defaults filled in.
    text: ModelSpec
    processor_settings: Settings

    MODEL_TYPES: ClassVar[tuple[str, ...]]
    GGUF_TYPE: ClassVar[str]  # Of its projector.
    GGUF_ARCHITECTURES: ClassVar[tuple[str, ...]]  # Of its language model.
    PROCESSOR: ClassVar[str]  # Transformers' class that needs no PyTorch.
    OLDER_SETTINGS: ClassVar[tuple[str, ...]] = ()  # It takes them, but does not list them.
    IMAGE_TOKEN: ClassVar[str]
    PLACEHOLDER: ClassVar[str]  # It stands for an image in a prompt, until its layout replaces it.
    WRITTEN: ClassVar[str] = "{}"  # What a chat template writes around that.

    @classmethod
    @abc.abstractmethod
    def from_gguf(cls, file: Mmproj, text: ModelSpec) -> Self:
        """With only those of its processor's settings that the file has."""

    @property
    @abc.abstractmethod
    def spec(self) -> TowerSpec: ...

    @property
    @abc.abstractmethod
    def naming(self) -> Naming: ...

    @property
    @abc.abstractmethod
    def gguf_naming(self) -> Naming: ...

    @abc.abstractmethod
    def layout(self, width: int, height: int) -> Layout:
        """From an image's size alone, so that a prompt is checked before any work is done."""

    @abc.abstractmethod
    def patches(self, image: Any) -> list[Patches]:
        """For each run of the layout of an RGB image."""

    @abc.abstractmethod
    def usual_settings(self) -> Settings:
        """Those of the published models' processors, for a model that has no file of them."""

    def with_usual_settings(self) -> Self:
        settings = self.usual_settings() | self.processor_settings
        return dataclasses.replace(self, processor_settings=settings)

    @property
    def most_patches(self) -> int:
        """In one run."""
        return self.spec.position_rows

    def seeing(self, spec: ModelSpec) -> ModelSpec:
        """The language model, as it must be to read images."""
        return spec.replace(images=ImageUse())

    @functools.cached_property
    def processor(self) -> Any:
        return getattr(load_transformers(), self.PROCESSOR)(
            **copy.deepcopy(self.processor_settings)
        )

    def process(self, image: Any, **options: Any) -> Any:
        return self.processor(image, return_tensors="np", **options)


def seeing_images_whole(spec: ModelSpec, use: ImageUse, *, only_in_windows: bool) -> ModelSpec:
    looks_ahead = [
        bool(layer.attention and (layer.attention.window or not only_in_windows))
        for layer in spec.layers
    ]
    return spec.with_attention(looks_ahead=looks_ahead).replace(images=use)


# SigLIP, which takes a square of a fixed size.

SIGLIP_NAMES = (
    ("patches", "embeddings.patch_embedding"),
    ("positions", "embeddings.position_embedding"),
    ("final_norm", "post_layernorm"),
    *in_layers(
        "encoder.layers.{}",
        ("attention_norm", "layer_norm1"),
        ("qkv_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        ("o_proj", "self_attn.out_proj"),
        ("mlp_norm", "layer_norm2"),
        ("up_proj", "mlp.fc1"),
        ("down_proj", "mlp.fc2"),
    ),
)
GGUF_NAMES = (
    ("patches", "v.patch_embd"),
    ("positions", "v.position_embd"),
    ("final_norm", "v.post_ln"),
    *in_layers(
        "v.blk.{}",
        ("attention_norm", "ln1"),
        ("qkv_proj", "attn_q", "attn_k", "attn_v"),
        ("qkv_proj", "attn_qkv"),
        ("o_proj", "attn_out"),
        ("mlp_norm", "ln2"),
        ("up_proj", "ffn_up"),
        ("down_proj", "ffn_down"),
        # The first files have these two names the wrong way round, as their shapes show.
        ("up_proj", "ffn_down"),
        ("down_proj", "ffn_up"),
    ),
)


def siglip_spec(config: Settings, **projector: Any) -> TowerSpec:
    attention = plain_attention(config["hidden_size"], config["num_attention_heads"])
    stack = StackSpec(
        attentions=(attention,) * config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        activation=activation_named(config["hidden_act"]),
        norm_epsilon=config["layer_norm_eps"],
    )
    return TowerSpec(
        stack=stack,
        patch_size=config["patch_size"],
        patch_values=3 * config["patch_size"] ** 2,
        position_rows=(config["image_size"] // config["patch_size"]) ** 2,
        **projector,
    )


def siglip_patches(spec: TowerSpec, pixels: np.ndarray) -> Patches:
    """`pixels` has the channels first. What is left over beyond whole patches is not seen."""
    size = spec.patch_size
    side = pixels.shape[1] // size
    if side**2 != spec.position_rows or pixels.shape[1] != pixels.shape[2]:
        raise ConfigError(f"its image processor makes {pixels.shape}, which its tower cannot take")
    places = in_groups(side, side, spec.group_side)
    grid = pixels[:, : side * size, : side * size].reshape(3, side, size, side, size)
    values = grid[:, places[:, 0], :, places[:, 1]].reshape(len(places), -1)
    rows = places[:, :1] * side + places[:, 1:]
    return Patches(values.astype(np.float32), places, rows, np.ones(rows.shape, np.float32))
