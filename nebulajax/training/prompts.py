"""The user's prompts as token ids, without repeats, split into training and held-out ones."""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from nebulajax.batch.answering import warn_of_unused
from nebulajax.batch.prompt_file import Entry, PromptFile
from nebulajax.engine.prompts import check_ids
from nebulajax.errors import ConfigError, RequestError
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.text.tokenizer import UNBOUNDED

_log = logging.getLogger(__name__)

LEAST_PROMPTS = 16
_HELD_OUT_SHARE = 0.2
_LEAST_HELD_OUT = 8
_MOST_HELD_OUT = 256


class Split(NamedTuple):
    training: list[list[int]]
    held_out: list[list[int]]

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]


def split_prompts(
    file: PromptFile, model: Checkpoint, template: Mapping[str, Any] | None, longest: int, seed: int
) -> Split:
    """With no `template` variables, text is continued. The file's order makes no difference."""
    entries = file.count()
    prompts = {}
    too_long = 0
    for entry in file:
        try:
            ids = _token_ids(entry, model, template)
        except RequestError as error:
            raise ConfigError(f"{file.path}, line {entry.line}: {error}") from None
        if len(ids) > longest:
            too_long += 1
        else:
            prompts[hashlib.sha256(msgspec.json.encode([seed, ids])).digest()] = ids
    warn_of_unused(file)
    left_out = f"{too_long} of {entries} prompts have over {longest} tokens, and are left out"
    if len(prompts) < LEAST_PROMPTS:
        raise ConfigError(
            f"{file.path} has {len(prompts)} different prompts to use, and it takes "
            f"{LEAST_PROMPTS} to train on some and test on others; add more."
            f"{f' {left_out}.' * bool(too_long)}"
        )
    if too_long:
        _log.warning("%s; --max_prompt_tokens sets that.", left_out)
    shuffled = [prompts[key] for key in sorted(prompts)]
    count = min(max(round(_HELD_OUT_SHARE * len(shuffled)), _LEAST_HELD_OUT), _MOST_HELD_OUT)
    return Split(shuffled[count:], shuffled[:count])


def _token_ids(entry: Entry, model: Checkpoint, template: Mapping[str, Any] | None) -> list[int]:
    if entry.error:
        raise RequestError(f"The entry {entry.error}.")
    if isinstance(entry.prompt, list):
        check_ids(entry.prompt, model, "prompt")
        return entry.prompt
    if entry.prompt and template is None:
        return model.tokenizer.encode(entry.prompt, 2**30)
    messages = entry.messages or [{"role": "user", "content": entry.prompt}]
    return model.tokenizer.encode_chat(messages, template or {}, UNBOUNDED)
