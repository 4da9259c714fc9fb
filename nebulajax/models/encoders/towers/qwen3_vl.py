"""Qwen3-VL and Qwen3.5, which take an image at its own size, and give its tokens a grid."""

import importlib
import math
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from nebulajax.models.encoders.inputs import Patches, in_groups
from nebulajax.models.encoders.spec import (
    Naming,
    StackSpec,
    TowerSpec,
    activation_named,
    in_layers,
    plain_attention,
)
from nebulajax.models.encoders.vision import GGUF_NAMES, Layout, Mmproj, Settings, TokenRun, Vision
from nebulajax.models.rope import Rope
from nebulajax.models.spec import ImageUse, ModelSpec

_USUAL_SIZE = {"shortest_edge": 256**2, "longest_edge": 4096**2}  # In pixels, despite the names.
_FRAMES = 2  # A patch is of a video, and has an image so many times.
_MERGER = {"norm": "norm", "up": "linear_fc1", "out": "linear_fc2"}


class Qwen3Vl(Vision):
    MODEL_TYPES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    GGUF_TYPE = "qwen3vl_merger"
    GGUF_ARCHITECTURES = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    PROCESSOR = "Qwen2VLImageProcessorPil"
    OLDER_SETTINGS = ("min_pixels", "max_pixels")
    IMAGE_TOKEN = "<|image_pad|>"
    PLACEHOLDER = "<|image_pad|>"
    WRITTEN = "<|vision_start|>{}<|vision_end|>"

    @classmethod
    def from_gguf(cls, file: Mmproj, text: ModelSpec) -> Self:
        vision = file.siglip_config()
        is_deep = file.setting("is_deepstack_layers", [])
        vision |= {
            "depth": vision["num_hidden_layers"],
            "num_heads": vision["num_attention_heads"],
            "temporal_patch_size": _FRAMES,
            "spatial_merge_size": file.setting("spatial_merge_size", 2),
            "num_position_embeddings": file.shapes["v.position_embd.weight"][0],
            "deepstack_visual_indexes": [layer for layer, so in enumerate(is_deep) if so],
        }
        return cls({"vision_config": vision}, text, file.normalization())

    def usual_settings(self) -> Settings:
        spec = self.spec
        return {"patch_size": spec.patch_size, "merge_size": spec.group_side, "size": _USUAL_SIZE}

    @property
    def spec(self) -> TowerSpec:
        vision = self.config["vision_config"]
        theta = (vision.get("rope_parameters") or {}).get("rope_theta", 1e4)
        rope = Rope(theta=theta, is_axial=True)
        attention = plain_attention(vision["hidden_size"], vision["num_heads"], rope=rope)
        stack = StackSpec(
            attentions=(attention,) * vision["depth"],
            hidden_size=vision["hidden_size"],
            mlp_size=vision["intermediate_size"],
            activation=activation_named(vision["hidden_act"]),
            norm_epsilon=1e-6,
        )
        has_deep_layers = "qwen3_5" not in self.config.get("model_type", "")
        return TowerSpec(
            stack=stack,
            patch_size=vision["patch_size"],
            patch_values=3 * vision["temporal_patch_size"] * vision["patch_size"] ** 2,
            position_rows=vision["num_position_embeddings"],
            group_side=vision["spatial_merge_size"],
            has_merging_mlp=True,
            deep_layers=tuple(vision["deepstack_visual_indexes"]) if has_deep_layers else (),
            out_size=self.text.hidden_size,
        )

    @property
    def naming(self) -> Naming:
        deep = [
            (f"deep.{layer}.{ours}", f"visual.deepstack_merger_list.{number}.{stored}")
            for number, layer in enumerate(self.spec.deep_layers)
            for ours, stored in _MERGER.items()
        ]
        names = (
            ("patches", "visual.patch_embed.proj"),
            ("positions", "visual.pos_embed"),
            ("final_norm", "visual.merger.norm"),
            *[(f"merger.{ours}", f"visual.merger.{stored}") for ours, stored in _MERGER.items()],
            *deep,
            *in_layers(
                "visual.blocks.{}",
                ("attention_norm", "norm1"),
                ("qkv_proj", "attn.qkv"),
                ("o_proj", "attn.proj"),
                ("mlp_norm", "norm2"),
                ("up_proj", "mlp.linear_fc1"),
                ("down_proj", "mlp.linear_fc2"),
            ),
        )
        return Naming(names)

    @property
    def gguf_naming(self) -> Naming:
        deep = [
            (f"deep.{layer}.{ours}", f"v.deepstack.{layer}.{stored.removeprefix('linear_')}")
            for layer in self.spec.deep_layers
            for ours, stored in _MERGER.items()
        ]
        names = (
            ("patches.weight", "v.patch_embd.weight", "v.patch_embd.weight.1"),
            *GGUF_NAMES,
            ("merger.up", "mm.0"),
            ("merger.out", "mm.2"),
            *deep,
        )
        return Naming(names, {"patches.weight": _with_frames})

    @property
    def most_patches(self) -> int:
        settings = self.processor_settings
        pixels = settings.get("max_pixels") or settings.get("size", _USUAL_SIZE)["longest_edge"]
        return pixels // self.spec.patch_size**2

    def seeing(self, spec: ModelSpec) -> ModelSpec:
        use = ImageUse(deep_layers=len(self.spec.deep_layers), has_grid_positions=True)
        return spec.replace(images=use)

    def layout(self, width: int, height: int) -> Layout:
        size = self.processor.size
        side = self.spec.patch_size * self.spec.group_side
        sizing = importlib.import_module(type(self.processor).__module__)
        height, width = sizing.smart_resize(
            height, width, side, min_pixels=size.shortest_edge, max_pixels=size.longest_edge
        )
        return [TokenRun(height * width // side**2, columns=width // side)]

    def patches(self, image: Any) -> list[Patches]:
        processed = self.process(image)
        ((_, rows, columns),) = processed["image_grid_thw"]
        places = in_groups(rows, columns, self.spec.group_side)
        side = math.isqrt(self.spec.position_rows)
        row_taps, row_weights = _between(places[:, 0], rows, side)
        column_taps, column_weights = _between(places[:, 1], columns, side)
        table_rows = (row_taps[:, :, None] * side + column_taps[:, None]).reshape(-1, 4)
        weights = (row_weights[:, :, None] * column_weights[:, None]).reshape(-1, 4)
        return [Patches(processed["pixel_values"].astype(np.float32), places, table_rows, weights)]


def _between(
    places: Int[np.ndarray, " patches"], count: int, side: int
) -> tuple[Int[np.ndarray, "patches 2"], Float[np.ndarray, "patches 2"]]:
    """The table's two neighbours of each place, and their weights, if the ends are to meet."""
    exact = places * (side - 1) / max(count - 1, 1)
    lower = exact.astype(np.int32)
    taps = np.stack([lower, np.minimum(lower + 1, side - 1)], axis=1)
    return taps, np.stack([1 - (exact - lower), exact - lower], axis=1).astype(np.float32)


def _with_frames(*frames: np.ndarray) -> np.ndarray:
    return np.stack(frames, axis=2)


VISIONS = [Qwen3Vl]
