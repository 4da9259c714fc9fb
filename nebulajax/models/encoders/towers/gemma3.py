"""Gemma 3: SigLIP over the whole image, whose tokens then see each other in every layer."""

import math
from typing import Any, Self

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.models.encoders.inputs import Patches
from nebulajax.models.encoders.spec import Naming, TowerSpec
from nebulajax.models.encoders.vision import (
    GGUF_NAMES,
    SIGLIP_NAMES,
    Layout,
    Mmproj,
    Settings,
    TokenRun,
    Vision,
    seeing_images_whole,
    siglip_patches,
    siglip_spec,
)
from nebulajax.models.spec import ImageUse, ModelSpec

_TRANSPOSED = {"merger.out.weight": np.transpose}


class Gemma3(Vision):
    MODEL_TYPES = ("gemma3",)
    GGUF_TYPE = "gemma3"
    GGUF_ARCHITECTURES = ("gemma3",)
    PROCESSOR = "Gemma3ImageProcessorPil"
    IMAGE_TOKEN = "<image_soft_token>"
    PLACEHOLDER = "<start_of_image>"

    @classmethod
    def from_gguf(cls, file: Mmproj, text: ModelSpec) -> Self:
        vision = file.siglip_config()
        patches = vision["image_size"] // vision["patch_size"]
        side = patches // file.setting("projector.scale_factor", 4)
        config = {"vision_config": vision, "mm_tokens_per_image": side**2}
        return cls(config, text, file.normalization())

    def usual_settings(self) -> Settings:
        pixels = self.config["vision_config"]["image_size"]
        return {"size": {"height": pixels, "width": pixels}}

    @property
    def spec(self) -> TowerSpec:
        if self.processor_settings.get("do_pan_and_scan"):
            raise ConfigError("do_pan_and_scan is not implemented")
        vision = self.config["vision_config"]
        side = vision["image_size"] // vision["patch_size"]
        return siglip_spec(
            vision,
            group_side=side // math.isqrt(self._tokens),
            averages=True,
            pooled_epsilon=vision["layer_norm_eps"],
            has_pooled_weight=True,
            out_size=self.text.hidden_size,
        )

    @property
    def naming(self) -> Naming:
        names = (
            *SIGLIP_NAMES,
            ("pooled_norm", "multi_modal_projector.mm_soft_emb_norm"),
            ("merger.out.weight", "multi_modal_projector.mm_input_projection_weight"),
        )
        return Naming(names, _TRANSPOSED | {"pooled_norm.weight": _plus_one})

    @property
    def gguf_naming(self) -> Naming:
        names = (("pooled_norm", "mm.soft_emb_norm"), ("merger.out", "mm.input_projection"))
        return Naming((*GGUF_NAMES, *names), _TRANSPOSED)

    def seeing(self, spec: ModelSpec) -> ModelSpec:
        return seeing_images_whole(spec, ImageUse(whole_tokens=self._tokens), only_in_windows=False)

    def layout(self, width: int, height: int) -> Layout:
        return ["\n\n<start_of_image>", TokenRun(self._tokens), "<end_of_image>\n\n"]

    def patches(self, image: Any) -> list[Patches]:
        return [siglip_patches(self.spec, self.process(image)["pixel_values"][0])]

    @property
    def _tokens(self) -> int:
        return self.config["mm_tokens_per_image"]


def _plus_one(weight: np.ndarray) -> np.ndarray:
    return weight.astype(np.float32) + 1


VISIONS = [Gemma3]
