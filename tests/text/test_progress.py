import io
import sys

import pytest

from nebulajax.text import progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_log_plain_lines(monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "_LINE_EVERY_S", 0)
    monkeypatch.setattr(sys, "stderr", errors := io.StringIO())
    errors.isatty = lambda: is_terminal
    assert list(progress.progress("Counting", range(4))) == [0, 1, 2, 3]
    said = errors.getvalue()
    assert "Counting: 100%" in said
    assert ("\r" in said) == ("%|" in said) == is_terminal
