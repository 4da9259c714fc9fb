from pathlib import Path

import huggingface_hub
import pytest

from nebulajax.models.loading.built_in import KNOWN_CONFIGS
from nebulajax.models.loading.checkpoint import open_checkpoint


def spec_of(name):
    return open_checkpoint(str(name), dummy=True).weights.spec


@pytest.mark.parametrize("name", [name for name in KNOWN_CONFIGS if "SmolLM2" in name])
def test_a_known_shape_is_the_hubs(name):
    assert spec_of(name) == spec_of(
        Path(huggingface_hub.hf_hub_download(name, "config.json")).parent
    )


def test_qwen3s_known_shapes_have_the_published_sizes():
    sizes = [spec_of(f"Qwen/Qwen3-{size}B").parameters for size in (0.6, 1.7, 8)]
    assert sizes == [596_049_920, 1_720_574_976, 8_190_735_360]
