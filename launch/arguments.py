"""Reads a command line as the users of vLLM and llama.cpp write it too, for absl."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from absl import flags

from nebulajax import ConfigError, vllm_names

_KEY_FLAG = re.compile(r"--?(api|admin)[-_]key(?:=(.*))?", re.DOTALL)
_MODEL_NAME = re.compile(r"[\w.~-]*/[\w./@:-]+|random:.*|.*\.gguf")
_SHORTEST_DASHED_KEY = 8
_GGUF_REPO_FLAGS = ("hf", "hfr", "hf_repo")  # As in llama.cpp.


def normalize(arguments: Sequence[str]) -> list[str]:
    """Rewrites a command line as absl reads it. A bare word is the model."""
    rest, keys = _take_keys(arguments)
    known = flags.FLAGS
    own = keys
    foreign = dict[str, Any]()
    while rest:
        if not (found := re.fullmatch(r"--?([A-Za-z][\w.-]*)(=(.*))?", word := rest.pop(0), re.S)):
            if "model" in known and "model" not in foreign:
                foreign["model"] = word
            else:
                own.append(word)  # Absl's caller refuses it.
            continue
        name, _, key = found[1].replace("-", "_").partition(".")
        name = name if name in known else vllm_names.SHORT_FLAGS.get(name, name)
        value = found[3]
        if name in _GGUF_REPO_FLAGS and (value or rest):
            name = "model"
            value = value or rest.pop(0)
            value = value if ":" in value else f"{value}:latest"
        if (negated := re.sub("^no_?", "", name)) != name and _is_switch(negated):
            name = negated
            value = "false"
        elif value is None and _is_switch(name):
            value = "true"
        elif value is None and rest and (name in known or name in vllm_names.NAMES):
            value = rest.pop(0)
            while _is_list(name) and rest and not rest[0].startswith("-"):
                value += f",{rest.pop(0)}"
        is_foreign = name in vllm_names.NAMES and (
            name not in known or vllm_names.NAMES[name].convert
        )
        if value is None or not (key or is_foreign or (name == "model" and name in known)):
            own.append(word if value is None else f"--{name}={value}")
        elif key:
            _set_within(foreign, [name, *key.split(".")], value)
        elif name == "model" and foreign.get(name, value) != value:
            raise ConfigError(f"Both {foreign[name]} and {value} are named as the model; give one.")
        else:
            foreign[name] = {"true": True, "false": False}.get(value, value)
    translated = vllm_names.translate(foreign).items()
    for name, value in translated:
        if any(each.startswith(f"--{name}=") and each != f"--{name}={value}" for each in own):
            raise ConfigError(f"{name} is set twice, in two ways; give one of them.")
    return [*(f"--{n}={json.dumps(e) if isinstance(e, dict) else e}" for n, e in translated), *own]


def _take_keys(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The other arguments, and a flag for each kind of key, which has a line for each key.

    They go first, so that no error can quote one.
    """
    rest = list(arguments)
    others = list[str]()
    keys = dict[str, list[str]]()
    starts_with_flag = any(word.startswith("-") for word in arguments[:1])
    lacks_model = starts_with_flag and not _names(arguments, "(model|hf|hfr|hf[-_]repo)")
    while rest:
        if not (found := _KEY_FLAG.fullmatch(word := rest.pop(0))):
            others.append(word)
            continue
        given = [] if found[2] is None else [found[2]]
        while rest and not _is_a_flag(rest[0], is_first=not given):
            given.append(rest.pop(0))
        may_end_in_model = lacks_model and len(given) > 1 and not given[-1].startswith("-")
        if may_end_in_model and (found[2] or _is_the_model(given[-1], arguments)):
            others.append(given.pop())
        keys.setdefault(f"{found[1]}_key", []).extend(given or [""])
    return others, [f"--{name}=" + "\n".join(given) for name, given in keys.items()]


def _is_a_flag(word: str, *, is_first: bool) -> bool:
    """A random key may begin with a dash too."""
    name = re.split("[=.]", word.lstrip("-"))[0].replace("-", "_")
    is_known = name in flags.FLAGS or name in vllm_names.NAMES or name in vllm_names.SHORT_FLAGS
    is_known |= name in _GGUF_REPO_FLAGS
    looks_like_one = word.startswith("--") or len(name) < _SHORTEST_DASHED_KEY
    return word.startswith("-") and (is_known or (looks_like_one and not is_first))


def _is_the_model(word: str, arguments: Sequence[str]) -> bool:
    """Of the last word after a key, where no model is named. If in doubt, it refuses."""
    looks_like_one = os.path.exists(word) or bool(_MODEL_NAME.fullmatch(word))
    if looks_like_one == _names(arguments, "config"):
        raise ConfigError(
            "A word after a key may be the model or another key. Name the model first, or repeat "
            "the flag for each key."
        )
    return looks_like_one


def _names(arguments: Sequence[str], flag: str) -> bool:
    return any(re.fullmatch(f"--?{flag}(=.*)?", word) for word in arguments)


def _set_within(options: dict[str, Any], path: list[str], text: str) -> None:
    """For `--name.key value`, whose value is JSON if it can be."""
    value: Any = text
    with contextlib.suppress(ValueError):
        value = json.loads(text)
    try:
        functools.reduce(lambda own, e: own.setdefault(e, {}), path[:-1], options)[path[-1]] = value
    except (AttributeError, TypeError):
        raise ConfigError(f"--{path[0]} is given both whole and by its keys.") from None


def _is_switch(name: str) -> bool:
    if name in flags.FLAGS:
        return flags.FLAGS[name].boolean
    return name in vllm_names.NAMES and bool(vllm_names.SWITCH.fullmatch(name))


def _is_list(name: str) -> bool:
    is_list_flag = name in flags.FLAGS and isinstance(flags.FLAGS[name].parser, flags.ListParser)
    return is_list_flag or name in ("lora_modules", "allowed_media_domains")
