"""Which words of a command line are keys."""

import pytest
from absl import flags

from launch.arguments import normalize
from nebulajax import ConfigError


@pytest.fixture(autouse=True)
def known_flags(monkeypatch):
    known = flags.FlagValues()
    for name in ("model", "config", "port", "api_key"):
        flags.DEFINE_string(name, None, "", flag_values=known)
    monkeypatch.setattr(flags, "FLAGS", known)


@pytest.mark.parametrize(
    ("line", "keys", "model"),
    [
        ("m --api-key a b --port 1 --api_key=c", "a b c", "m"),
        ("--api-key a Qwen/Qwen3-8B", "a", "Qwen/Qwen3-8B"),
        ("--api-key=a gpt2", "a", "gpt2"),
        ("--config tiny --api-key a ab/cd+x=", "a ab/cd+x=", None),
        ("m --api-key -a -a_long_random_key -O3", "-a -a_long_random_key", "m"),
        ("m --api-key --port 1", "", "m"),
        ("--api-key a b -hf some/repo:Q8_0", "a b", "some/repo:Q8_0"),
        ("--hf-repo=some/repo --api-key a", "a", "some/repo:latest"),
    ],
)
def test_keys_and_the_model_are_told_apart(line, keys, model):
    given = dict(word.partition("=")[::2] for word in normalize(line.split()))
    assert (given["--api_key"].split(), given.get("--model")) == (keys.split(), model)


@pytest.mark.parametrize("line", ["--api-key a gpt2", "--config cpu --api-key a some/gpt2"])
def test_a_word_that_may_be_either_is_refused_and_not_printed(line):
    with pytest.raises(ConfigError, match="the model or another key") as caught:
        normalize(line.split())
    assert "gpt2" not in str(caught.value)
