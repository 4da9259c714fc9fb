import pytest

from nebulajax import ConfigError
from nebulajax.hardware.cards import CARDS
from nebulajax.kernels import select
from nebulajax.kernels.reference import Kernels


def test_without_triton_a_card_falls_back_unless_its_kernel_was_asked_for(monkeypatch, caplog):
    monkeypatch.setattr(select, "_TRITON", "jax.experimental.pallas.absent")
    assert type(select.select_kernels(CARDS["h100"])) is Kernels
    assert "falls back to XLA" in caplog.text
    with pytest.raises(ConfigError, match="no Triton back end"):
        select.select_kernels(CARDS["h100"], "gpu")
