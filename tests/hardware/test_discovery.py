import importlib.metadata
import types

import msgspec
import pytest

from nebulajax.errors import ConfigError
from nebulajax.hardware import probe
from nebulajax.hardware.cards import CARDS, GIB
from nebulajax.hardware.discovery import inspect_machine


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
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: ["a plugin"])
    monkeypatch.setenv("JAX_PLATFORMS", "cpu,cpu")
    assert inspect_machine("auto").devices == ()
    monkeypatch.setenv("JAX_PLATFORMS", "unheard-of")
    with pytest.raises(ConfigError, match=r"cannot open this machine's devices.*unheard-of"):
        inspect_machine("auto")
