"""The two tables by which a draft reads and proposes the tokens of another tokenizer.

Tokens are matched by their bytes. The two chat templates' special tokens are matched by their job.
"""

import dataclasses
import functools

import llguidance
import numpy as np

from nebulajax.models.spec import MOST_PIECES, PIECES, TARGET_IDS
from nebulajax.text.grammar import Vocabulary


@dataclasses.dataclass(frozen=True, kw_only=True)
class Translation:
    target: Vocabulary
    draft: Vocabulary
    # Pairs of a target's token and the draft's that does its job in a chat. The first pair that has
    # a draft's token says what that is proposed as.
    markup: tuple[tuple[int, int], ...]


@functools.lru_cache(maxsize=1)
def tables_of(translation: Translation) -> dict[str, np.ndarray]:
    """By their names among the draft's tensors. `models/translated.py` says what they hold."""
    target = translation.target.load()
    draft = translation.draft.load()
    assert target is not None and draft is not None
    target_bytes = _bytes_of_each(target)
    draft_bytes = _bytes_of_each(draft)

    pieces = np.full((len(target_bytes), MOST_PIECES), -1, np.float32)
    for token, spelling in enumerate(_spelled(target_bytes, draft, draft_bytes)):
        kept = spelling[-MOST_PIECES:]
        pieces[token, : len(kept)] = kept
    spellings = _spelled(draft_bytes, target, target_bytes)
    target_ids = np.array([spelling[0] for spelling in spellings], np.float32)

    for target_token, draft_token in reversed(translation.markup):
        pieces[target_token] = -1
        pieces[target_token, 0] = draft_token
        if draft.is_special_token(draft_token):
            target_ids[draft_token] = target_token
    return {PIECES: pieces.ravel(), TARGET_IDS: target_ids}


def _bytes_of_each(tokenizer: llguidance.LLTokenizer) -> list[bytes]:
    return [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]


def _spelled(
    texts: list[bytes], tokenizer: llguidance.LLTokenizer, its_bytes: list[bytes]
) -> list[list[int]]:
    """Each text in a tokenizer's tokens. One that it cannot spell, as of padding, gets token 0."""
    # Of two tokens with the same bytes, the earlier is usually a fallback that no model writes.
    token_by_bytes = {text: token for token, text in enumerate(its_bytes)}
    return [
        [token_by_bytes[text]] if text in token_by_bytes else tokenizer.tokenize_bytes(text) or [0]
        for text in texts
    ]
