import importlib.metadata
import types

import msgspec
import pytest
from jax._src import hardware_utils

from nebulajax.errors import ConfigError
from nebulajax.hardware import discovery, probe
from nebulajax.hardware.cards import CARDS, GIB
from nebulajax.hardware.discovery import has_tpu_chips, inspect_machine


def test_an_unlisted_card_is_described_by_what_it_and_its_driver_say():
    def memory(free, total):
        free.contents.value, total.contents.value = 40 * GIB, 45 * GIB
        return 0

    calls = dict.fromkeys(
        ["cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent"], lambda *_: 0
    )
    driver = types.SimpleNamespace(cuMemGetInfo_v2=memory, **calls)
    device = types.SimpleNamespace(
        device_kind="NVIDIA L40S",
        platform="gpu",
        compute_capability="8.9",
        core_count=142,
        local_hardware_id=0,
        memory_stats=lambda: {"bytes_limit": 44 * GIB},
    )
    found = probe.describe(device, driver)
    changes = {"name": "NVIDIA L40S", "cores": 142, "memory_bytes": 45 * GIB}
    assert found.card == msgspec.structs.replace(CARDS["rtx4090"], **changes)
    assert (found.free_bytes, probe.describe(device, None).free_bytes) == (40 * GIB, 44 * GIB)


def test_the_probe_process_reports_what_jax_sees(monkeypatch):
    plugin = importlib.metadata.EntryPoint("xla_rocm", "a.module", "jax_plugins")
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [plugin])
    monkeypatch.setenv("JAX_PLATFORMS", "cpu,cpu")
    assert inspect_machine("auto").devices == ()
    monkeypatch.setenv("JAX_PLATFORMS", "unheard-of")
    with pytest.raises(ConfigError, match=r"cannot open this machine's devices.*unheard-of"):
        inspect_machine("auto")


@pytest.fixture
def card(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(discovery, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_card_that_jax_cannot_use_is_an_error_with_its_reason(card, tmp_path, monkeypatch):
    (tmp_path / "broken_plugin.py").write_text(
        "def initialize(): raise RuntimeError('Unable to load cuDNN. Is it installed?')"
    )
    (tmp_path / "broken-1.dist-info").mkdir()
    (tmp_path / "broken-1.dist-info/METADATA").write_text("Name: broken\nVersion: 1\n")
    (tmp_path / "broken-1.dist-info/entry_points.txt").write_text(
        "[jax_plugins]\nxla_cuda_broken = broken_plugin\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=r"Unable to load cuDNN.*platform=cpu"):
        inspect_machine("auto")
    assert inspect_machine("cpu").devices == ()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert inspect_machine("auto").devices == ()


def test_a_card_with_no_plugin_is_not_passed_over_in_silence(card, monkeypatch, caplog):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    assert inspect_machine("auto").devices == ()
    assert "its cuda12 or cuda13 extra" in caplog.text


@pytest.mark.parametrize("device", ["0x0027", "0x005e", "0x0063", "0x006f", "0x0076", "0x0042"])
@pytest.mark.parametrize("vendor", ["0x1ae0", "0x8086"])
def test_tpu_chips_are_found_where_jax_finds_them(tmp_path, monkeypatch, vendor, device):
    (tmp_path / "0").mkdir()
    (tmp_path / "0/vendor").write_text(f"{vendor}\n")
    (tmp_path / "0/device").write_text(f"{device}\n")
    bus = types.SimpleNamespace(glob=lambda _: [str(tmp_path / "0/vendor")])
    monkeypatch.setattr(hardware_utils, "glob", bus)
    assert has_tpu_chips(tmp_path) == (
        hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0
    )


def test_a_chip_with_two_cores_counts_once():
    cores = [types.SimpleNamespace(platform="tpu", core_on_chip=n % 2) for n in range(8)]
    assert probe.one_for_each_chip(cores) == cores[::2]
