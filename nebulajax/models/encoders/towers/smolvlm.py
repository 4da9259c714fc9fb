"""SmolVLM and Idefics3: SigLIP over each tile of an image, and then over all of it, shrunk."""

from typing import Any, Self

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
    siglip_patches,
    siglip_spec,
)
from nebulajax.models.spec import ModelSpec

_AROUND = "<fake_token_around_image>"


class SmolVlm(Vision):
    MODEL_TYPES = ("idefics3", "smolvlm")
    GGUF_TYPE = "idefics3"
    GGUF_ARCHITECTURES = ("llama",)
    PROCESSOR = "Idefics3ImageProcessorPil"
    IMAGE_TOKEN = "<image>"
    PLACEHOLDER = "<image>"

    @classmethod
    def from_gguf(cls, file: Mmproj, text: ModelSpec) -> Self:
        vision = file.siglip_config()
        config = {"vision_config": vision, "scale_factor": file.setting("projector.scale_factor")}
        longest = file.setting("preproc_image_size", 0)
        settings = {"size": {"longest_edge": longest}} if longest else {}
        return cls(config, text, settings | file.normalization())

    def usual_settings(self) -> Settings:
        tile = self.config["vision_config"]["image_size"]
        return {"size": {"longest_edge": 4 * tile}, "max_image_size": {"longest_edge": tile}}

    @property
    def spec(self) -> TowerSpec:
        return siglip_spec(
            self.config["vision_config"],
            group_side=self.config["scale_factor"],
            out_size=self.text.hidden_size,
        )

    @property
    def naming(self) -> Naming:
        return Naming((*SIGLIP_NAMES, ("merger.out", "connector.modality_projection.proj")))

    @property
    def gguf_naming(self) -> Naming:
        return Naming((*GGUF_NAMES, ("merger.out", "mm.model.fc")))

    def layout(self, width: int, height: int) -> Layout:
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {})
        tile = TokenRun(self.spec.position_rows // self.spec.group)
        layout: Layout = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                layout += [f"{_AROUND}<row_{row}_col_{column}>", tile]
            layout.append("\n" if row < rows else "\n\n")
        return [*layout, f"{_AROUND}<global-img>", tile, _AROUND]

    def patches(self, image: Any) -> list[Patches]:
        (tiles,) = self.process(image, do_pad=False)["pixel_values"]
        return [siglip_patches(self.spec, tile) for tile in tiles]


VISIONS = [SmolVlm]
