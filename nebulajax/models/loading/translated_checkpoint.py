"""Joins a draft to a target that has another tokenizer."""

import dataclasses
from typing import NamedTuple

from nebulajax.errors import ConfigError, RequestError
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.models.loading.translation import Translation
from nebulajax.models.spec import PIECES, TARGET_IDS
from nebulajax.text.tokenizer import UNBOUNDED


class _Markup(NamedTuple):
    """A chat template's special tokens."""

    turn_ends: list[int]  # The template's own first, and then the model's other stop tokens.
    turn_start: list[int]  # It has one at most.
    after_role: list[int]  # Such as Llama's end of a header, where others have a new line.


def translated(draft: Checkpoint, target: Checkpoint) -> Checkpoint:
    """The draft, with the tables that let it take the target's token ids."""
    for model, role in [(draft, "draft"), (target, "target")]:
        if not model.has_token_bytes:
            raise ConfigError(
                f"The models have different tokenizers, and the bytes of the {role}'s tokens "
                "cannot be read; choose a draft_model from the target's family."
            )
    translation = Translation(
        target=target.vocabulary, draft=draft.vocabulary, markup=_matched_markup(target, draft)
    )
    weights = dataclasses.replace(
        draft.weights,
        spec=draft.weights.spec.replace(target_vocab_size=target.weights.spec.vocab_size),
        other_dtypes=draft.weights.other_dtypes | dict.fromkeys((PIECES, TARGET_IDS), "float32"),
        translation=translation,
    )
    return dataclasses.replace(draft, weights=weights)


def _matched_markup(target: Checkpoint, draft: Checkpoint) -> tuple[tuple[int, int], ...]:
    of_target = _markup_of(target)
    of_draft = _markup_of(draft)
    new_line = draft.tokenizer.encode("\n", UNBOUNDED, add_special_tokens=False)[-1:]
    jobs = [
        (of_target.turn_ends, of_draft.turn_ends[:1]),
        (of_target.turn_start, of_draft.turn_start),
        (of_target.after_role, of_draft.after_role[:1] or new_line),
    ]
    return tuple(
        (target_token, draft_token)
        for target_tokens, draft_tokens in jobs
        for target_token in target_tokens
        for draft_token in draft_tokens
    )


def _markup_of(model: Checkpoint) -> _Markup:
    """Reads it from what the template puts between a user's words and the answer."""
    tokenizer = model.tokenizer
    stop_tokens = model.eos_token_ids
    special = tokenizer.loaded.added_tokens_decoder.keys() - set(tokenizer.tag_ids.values())
    between = [
        token
        for token in _after_the_question(model)
        if token in special and tokenizer.decode([token], skip_special_tokens=False).strip()
    ]
    turn_ends = [token for token in between if token in stop_tokens]
    others = [token for token in between if token not in stop_tokens]
    return _Markup([*turn_ends, *sorted(stop_tokens)], others[:1], others[1:])


def _after_the_question(model: Checkpoint) -> list[int]:
    """The tokens that two different questions' prompts both end in. A base model has none."""
    try:
        first, second = (
            model.tokenizer.encode_chat([{"role": "user", "content": text}], {}, UNBOUNDED)
            for text in ("a", "b")
        )
    except RequestError:
        return []
    shared: list[int] = []
    while first and second and first[-1] == second.pop():
        shared.insert(0, first.pop())
    return shared
