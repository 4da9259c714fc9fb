"""The flags that say how one answer is sampled."""

import sys
from typing import Any

from absl import flags

_FLAGS: list[tuple[Any, str, Any, str]] = [
    (flags.DEFINE_integer, "min_tokens", 0, "the fewest tokens in an answer"),
    (flags.DEFINE_float, "temperature", None, "0 is greedy; the default is the model's"),
    (flags.DEFINE_float, "top_p", None, "keep the likeliest tokens up to this probability"),
    (flags.DEFINE_integer, "top_k", None, "keep this many of the likeliest tokens"),
    (flags.DEFINE_float, "min_p", None, "keep tokens with this share of the best's probability"),
    (flags.DEFINE_float, "presence_penalty", 0, "against tokens already in the output"),
    (flags.DEFINE_float, "frequency_penalty", 0, "the same, for each time"),
    (flags.DEFINE_float, "repetition_penalty", None, "a factor against tokens already seen"),
    (flags.DEFINE_integer, "seed", None, "fixes the output"),
    (flags.DEFINE_multi_string, "stop", None, "a string that ends the output; repeat for more"),
    (flags.DEFINE_bool, "ignore_eos", False, "go on after the end-of-sequence token"),
]


def define_sampling_flags(*, max_tokens: int | None) -> list[flags.FlagHolder[Any]]:
    """Each has the name of its field in `SamplingParams`."""
    limit = (flags.DEFINE_integer, "max_tokens", max_tokens, "the most tokens in an answer")
    return [
        define(name, default, text, module_name=sys.argv[0])
        for define, name, default, text in [limit, *_FLAGS]
    ]
