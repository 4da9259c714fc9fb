import subprocess
import sys

import pytest

from nebulajax import LLM, ConfigError
from nebulajax.config import read_config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ['{"version": 1, "model": "é", "depth": 2}', 'version = "1"\r\nmodel = "é"\r\ndepth = 2\r\n'],
)
def test_a_config_file_is_json_or_toml(tmp_path, text, encoding):
    (tmp_path / "config").write_bytes(text.encode(encoding))
    assert read_config(tmp_path / "config") == {"model": "é", "depth": 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "version 2.*upgrade"),
        ('version = "one"', "write the number 1"),
        ("dept = 2", "'dept'"),
        ("a = [", "Invalid"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"mine.toml: .*{cause}"):
        LLM(config=tmp_path / "mine.toml")


def test_windows_is_refused_in_plain_words():
    script = (
        "import sys; sys.platform = 'win32'; sys.modules['resource'] = None; import launch.serve"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "does not run on Windows" in done.stderr.splitlines()[-1]
