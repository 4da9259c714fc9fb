"""Gemma 4, which keeps an image's shape within a budget of tokens."""

import functools
import importlib
from typing import Any, ClassVar, Self

import numpy as np

from nebulajax.models.encoders.inputs import Patches, in_groups
from nebulajax.models.encoders.spec import (
    Naming,
    StackSpec,
    TowerSpec,
    activation_named,
    in_layers,
    plain_attention,
)
from nebulajax.models.encoders.vision import (
    Layout,
    Mmproj,
    Settings,
    TokenRun,
    Vision,
    seeing_images_whole,
)
from nebulajax.models.rope import Rope
from nebulajax.models.spec import ImageUse, ModelSpec
from nebulajax.text.transformers_import import load_transformers

_USUAL_TOKENS = 280
_MATRICES = {f"{part}_proj": f"self_attn.{part}_proj" for part in "qkvo"}
_MATRICES |= {f"{part}_proj": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_GGUF_MATRICES = {f"{part}_proj": f"attn_{part}" for part in "qkv"} | {"o_proj": "attn_out"}
_GGUF_MATRICES |= {f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}


class Gemma4(Vision):
    MODEL_TYPES: ClassVar[tuple[str, ...]] = ("gemma4",)
    GGUF_TYPE = "gemma4v"
    GGUF_ARCHITECTURES = ("gemma4",)
    PROCESSOR = "Gemma4ImageProcessorPil"
    IMAGE_TOKEN = "<|image|>"
    PLACEHOLDER = "<|image|>"

    @classmethod
    def from_gguf(cls, file: Mmproj, text: ModelSpec) -> Self:
        vision = file.siglip_config()
        (head_dim,) = file.shapes["v.blk.0.attn_q_norm.weight"]
        vision |= {
            "head_dim": head_dim,
            "num_key_value_heads": file.shapes["v.blk.0.attn_k.weight"][0] // head_dim,
            "hidden_activation": vision["hidden_act"],
            "rms_norm_eps": vision["layer_norm_eps"],
            "rope_parameters": {"rope_theta": 100.0},
            "pooling_kernel_size": file.setting("projector.scale_factor", 3),
            "position_embedding_size": file.shapes["v.position_embd.weight"][1],
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in file.shapes,
            "standardize": "v.std_bias" in file.shapes,
        }
        return cls({"vision_config": vision, "text_config": _text_config(text)}, text, {})

    def usual_settings(self) -> Settings:
        return {"patch_size": self.spec.patch_size, "pooling_kernel_size": self.spec.group_side}

    @property
    def spec(self) -> TowerSpec:
        vision = self.config["vision_config"]
        attention = plain_attention(
            vision["hidden_size"],
            vision["num_attention_heads"],
            kv_heads=vision["num_key_value_heads"],
            head_dim=vision["head_dim"],
            rope=Rope(theta=vision["rope_parameters"]["rope_theta"], is_axial=True),
            scale=1.0,
            biased="",
            normed="qkv",
        )
        stack = StackSpec(
            attentions=(attention,) * vision["num_hidden_layers"],
            hidden_size=vision["hidden_size"],
            mlp_size=vision["intermediate_size"],
            activation=activation_named(vision["hidden_activation"]),
            norm_epsilon=vision["rms_norm_eps"],
            norms="around",
            is_rms=True,
            has_norm_biases=False,
            has_final_norm=False,
            is_gated=True,
            has_mlp_biases=False,
            is_fused=False,
            is_clipped=vision["use_clipped_linears"],
        )
        return TowerSpec(
            stack=stack,
            patch_size=vision["patch_size"],
            patch_values=3 * vision["patch_size"] ** 2,
            has_patch_bias=False,
            position_rows=2 * vision["position_embedding_size"],
            group_side=vision["pooling_kernel_size"],
            averages=True,
            pooled_scale=vision["hidden_size"] ** 0.5,
            pooled_epsilon=vision["rms_norm_eps"],
            standardizes=vision["standardize"],
            out_size=self.text.hidden_size,
        )

    @property
    def naming(self) -> Naming:
        names = (
            ("patches", "patch_embedder.input_proj"),
            ("positions.weight", "patch_embedder.position_embedding_table"),
            ("standard.bias", "vision_tower.std_bias"),
            ("standard.scale", "vision_tower.std_scale"),
            ("merger.out", "embed_vision.embedding_projection"),
            *in_layers(
                "encoder.layers.{}",
                *_MATRICES.items(),
                *[(ours, f"{stored}.linear") for ours, stored in _MATRICES.items()],
                *[(f"{part}_norm", f"self_attn.{part}_norm") for part in "qk"],
                ("attention_norm", "input_layernorm"),
                ("attended_norm", "post_attention_layernorm"),
                ("mlp_norm", "pre_feedforward_layernorm"),
                ("fed_norm", "post_feedforward_layernorm"),
            ),
        )
        return Naming(names, self._conversions)

    @property
    def gguf_naming(self) -> Naming:
        names = (
            ("patches", "v.patch_embd"),
            ("positions", "v.position_embd"),
            ("standard.bias", "v.std_bias"),
            ("standard.scale", "v.std_scale"),
            ("merger.out", "mm.input_projection"),
            *in_layers(
                "v.blk.{}",
                *_GGUF_MATRICES.items(),
                *[(f"{part}_norm", f"attn_{part}_norm") for part in "qk"],
                ("attention_norm", "ln1"),
                ("attended_norm", "attn_post_norm"),
                ("mlp_norm", "ln2"),
                ("fed_norm", "ffn_post_norm"),
            ),
        )
        to_pixels = functools.partial(_with_channels_last, side=self.spec.patch_size)
        return Naming(names, self._conversions | {"patches.weight": to_pixels})

    @property
    def most_patches(self) -> int:
        return self._most_tokens * self.spec.group

    def seeing(self, spec: ModelSpec) -> ModelSpec:
        text = self.config["text_config"]
        blank = text.get("pad_token_id") or 0
        if text["use_bidirectional_attention"] != "vision":
            return spec.replace(images=ImageUse(blank_token=blank))
        use = ImageUse(blank_token=blank, whole_tokens=self._most_tokens)
        return seeing_images_whole(spec, use, only_in_windows=True)

    def layout(self, width: int, height: int) -> Layout:
        spec = self.spec
        sizing = importlib.import_module(type(self.processor).__module__)
        height, width = sizing.get_aspect_ratio_preserving_size(
            height, width, spec.patch_size, self.most_patches, spec.group_side
        )
        return [
            "<|image>",
            TokenRun(height * width // spec.patch_size**2 // spec.group),
            "<image|>",
        ]

    def patches(self, image: Any) -> list[Patches]:
        patches = self._patches_in_range(image)
        return [patches._replace(pixels=2 * (patches.pixels - 0.5))]

    def _patches_in_range(self, image: Any) -> Patches:
        """With values from 0 to 1. The table has the rows for columns, and then those for rows."""
        processed = self.process(image)
        columns, rows = 1 + processed["image_position_ids"][0].max(axis=0)
        places = in_groups(rows, columns, self.spec.group_side)
        pixels = processed["pixel_values"][0][places[:, 0] * columns + places[:, 1]]
        places = places[:, ::-1]
        table_rows = places + np.array([0, self.spec.position_rows // 2], np.int32)
        weights = np.ones(places.shape, np.float32)
        return Patches(pixels.astype(np.float32), places, table_rows, weights)

    @property
    def _most_tokens(self) -> int:
        return self.processor_settings.get("max_soft_tokens", _USUAL_TOKENS)

    @property
    def _conversions(self) -> dict[str, Any]:
        head_dim = self.config["vision_config"]["head_dim"]
        paired = functools.partial(_paired_by_halves, head_dim=head_dim)
        names = ("q_proj", "k_proj", "q_norm", "k_norm")
        conversions: dict[str, Any] = {f"model.layers.{{}}.{name}.weight": paired for name in names}
        return conversions | {"positions.weight": np.asarray}


class Gemma4Unified(Gemma4):
    """It has no layers. Each patch is as large as the other kind's group, and gives a vector."""

    MODEL_TYPES = ("gemma4_unified",)
    GGUF_TYPE = "gemma4uv"

    @classmethod
    def from_gguf(cls, file: Mmproj, text: ModelSpec) -> Self:
        vision = {
            "patch_size": file.setting("patch_size"),
            "pooling_kernel_size": file.setting("projector.scale_factor", 3),
            "mm_embed_dim": file.setting("embedding_length"),
            "mm_posemb_size": file.shapes["v.position_embd.weight"][1],
            "rms_norm_eps": file.setting("attention.layer_norm_epsilon"),
        }
        return cls({"vision_config": vision, "text_config": _text_config(text)}, text, {})

    @property
    def spec(self) -> TowerSpec:
        vision = self.config["vision_config"]
        size = vision["patch_size"] * vision["pooling_kernel_size"]
        stack = StackSpec(
            attentions=(),
            hidden_size=vision["mm_embed_dim"],
            mlp_size=0,
            activation="",
            norm_epsilon=1e-5,
        )
        return TowerSpec(
            stack=stack,
            patch_size=size,
            patch_values=3 * size**2,
            has_patch_norms=True,
            position_rows=2 * vision["mm_posemb_size"],
            group_side=1,
            averages=True,
            pooled_epsilon=vision["rms_norm_eps"],
            out_size=self.text.hidden_size,
        )

    @property
    def naming(self) -> Naming:
        names = (
            ("pixel_norm", "patch_ln1"),
            ("patches", "patch_dense"),
            ("patch_norm", "patch_ln2"),
            ("positions.weight", "pos_embedding"),
            ("final_norm", "pos_norm"),
            ("merger.out", "embedding_projection"),
        )
        return Naming(names, {"positions.weight": functools.partial(np.swapaxes, axis1=0, axis2=1)})

    @property
    def gguf_naming(self) -> Naming:
        names = (
            ("pixel_norm", "v.patch_norm.1"),
            ("patches", "v.patch_embd"),
            ("patch_norm", "v.patch_norm.2"),
            ("positions", "v.position_embd"),
            ("final_norm", "v.patch_norm.3"),
            ("merger.out", "mm.input_projection"),
        )
        to_pixels = functools.partial(_with_channels_last, side=self.spec.patch_size)
        by_pixel = ("patches.weight", "pixel_norm.weight", "pixel_norm.bias")
        return Naming(names, dict.fromkeys(by_pixel, to_pixels) | {"positions.weight": np.asarray})

    @functools.cached_property
    def processor(self) -> Any:
        """Its own needs PyTorch. The other kind's does the same, if it is given large patches."""
        settings = self.processor_settings | self.usual_settings()
        return getattr(load_transformers(), self.PROCESSOR)(**settings)

    def patches(self, image: Any) -> list[Patches]:
        return [self._patches_in_range(image)]


def _text_config(text: ModelSpec) -> Settings:
    """No file says whether an image's tokens see each other. They do but in the small models."""
    return {"use_bidirectional_attention": None if text.layer_inputs else "vision"}


def _paired_by_halves(stored: np.ndarray, head_dim: int) -> np.ndarray:
    """Each axis has half of a head there, and rotates within it. Here the two halves pair up."""
    return stored.reshape(-1, 2, 2, head_dim // 4, *stored.shape[1:]).swapaxes(1, 2)


def _with_channels_last(stored: np.ndarray, side: int) -> np.ndarray:
    return stored.reshape(-1, 3, side * side).swapaxes(1, 2)


VISIONS = [Gemma4, Gemma4Unified]
