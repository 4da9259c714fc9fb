"""Where a tower runs, and the room that it is given."""

import importlib.metadata
import json
import subprocess
import sys

import pytest

from nebulajax.engine.settling import settle_config
from nebulajax.hardware.cards import CARDS, GIB, Device
from nebulajax.hardware.discovery import Machine
from nebulajax.planning.encoders import plan_encoders
from nebulajax.planning.plan import make_plan

# Qwen3-VL-8B, whose tower has transformers' default sizes but for its output.
TEXT = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
TEXT |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
CONFIG = {"model_type": "qwen3_vl", "dtype": "bfloat16", "tie_word_embeddings": False}
CONFIG |= {"text_config": TEXT, "vision_config": {"out_hidden_size": 4096}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return str(folder)


def planned(folder, free_gib, **options):
    """The tower's platform, and the tokens that the device's KV has room for."""
    devices = (Device(CARDS["rtx4090"], int(free_gib * GIB)),)
    options |= {"model": folder, "load_format": "dummy", "platform": "gpu", "mode": "plain"}
    machine = Machine(free_host_bytes=64 * GIB, devices=devices)
    config, machine = settle_config(None, options, machine)
    tower = plan_encoders(config, machine).tower
    (worker,) = make_plan(config, machine).workers
    return tower and tower.setup.card.platform, worker.start.setups[0].limits.pages


def test_a_tower_shares_a_card_that_has_room_and_takes_that_from_the_kv(folder):
    platform, pages = planned(folder, 24)
    none, all_pages = planned(folder, 24, language_model_only=True)
    assert (platform, none) == ("gpu", None) and pages < all_pages
    assert planned(folder, 20.5) == ("cpu", planned(folder, 20.5, language_model_only=True)[1])


@pytest.mark.slow
@pytest.mark.skipif(
    not importlib.metadata.entry_points(group="jax_plugins"), reason="needs the check extra"
)
def test_the_largest_image_compiles_for_a_gpu_within_its_room(folder):
    command = [sys.executable, "-m", "tests.support.absent_tower", folder]
    needed, room = map(int, subprocess.check_output(command).split()[-2:])
    assert 0.5 * room < needed < room - GIB / 2
