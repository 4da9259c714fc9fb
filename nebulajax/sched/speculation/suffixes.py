"""Finds what followed a request's last tokens in earlier outputs, and in its prediction.

What it finds becomes the request's *reference*: a short text that its slot holds, and that lookup
searches as it does the request's own. So the index is asked once a round, and answers seldom.
"""

import array
import functools
import hashlib
from collections.abc import Sequence

from nebulajax.protocol.steps import LONGEST_MATCH, REFERENCE_TOKENS
from nebulajax.sched.state import Request

_KEY_TOKENS = 6  # Fewer would often match by chance, and each match is a message.
_LEAST_AHEAD = 64  # A reference is renewed once a request is this near its end.
_END = -1  # It follows each text.


class SuffixIndex:
    """A ring of recent texts, and a hash table of the last place where each key ended.

    Every token has an owner, and is shown only to requests of the same. As in the prefix cache,
    that is a tenant with a `cache_salt`.
    """

    def __init__(self, capacity: int) -> None:
        """Each token of `capacity` takes 20 bytes."""
        self._tokens = array.array("i", [0]) * capacity
        self._owners = array.array("q", [0]) * capacity
        self._ends = array.array("i", [0]) * (2 * capacity)
        self._cursor = 0

    def add(self, owner: int, text: Sequence[int]) -> None:
        """Stores a text in place of the oldest. Only its start is kept, if it is very long."""
        tokens = [*text[: len(self._tokens) // 2], _END]
        if self._cursor + len(tokens) > len(self._tokens):
            self._cursor = 0
        start = self._cursor
        self._cursor += len(tokens)
        self._tokens[start : self._cursor] = array.array("i", tokens)
        self._owners[start : self._cursor] = array.array("q", [owner]) * len(tokens)

        # Each key that some token follows.
        keys = zip(*[tokens[first:-2] for first in range(_KEY_TOKENS)], strict=False)
        ends = self._ends
        size = len(ends)
        for end, key in enumerate(keys, start + _KEY_TOKENS):
            ends[(hash(key) ^ owner) % size] = end

    def find(self, owner: int, key: list[int]) -> list[int]:
        """The key and what followed it, up to a reference's size. It is empty if nothing did."""
        end = self._ends[(hash(tuple(key)) ^ owner) % len(self._ends)]
        start = end - _KEY_TOKENS
        if not end or self._owners[start] != owner or self._tokens[start:end].tolist() != key:
            return []
        found = self._tokens[start : start + REFERENCE_TOKENS].tolist()
        return found[: found.index(_END)] if _END in found else found


class References:
    """Keeps each request's reference ahead of it."""

    def __init__(self, index_tokens: int, *, keeps_outputs: bool) -> None:
        """Without `keeps_outputs`, no request gains from another."""
        self._index = SuffixIndex(index_tokens)
        self._keeps_outputs = keeps_outputs

    def begin(self, request: Request, prediction: Sequence[int]) -> None:
        """Sets a new request's owner, and indexes its prediction as following its prompt."""
        state = request.draft_state
        state.prompt_length = len(request.tokens)
        salt = request.origin.salt
        if not self._keeps_outputs:  # Then even its prediction is for itself alone.
            salt = b"%d" % request.id + salt
        state.owner = _owner_of(salt)
        if prediction:
            text = [*request.tokens[-LONGEST_MATCH:], *prediction]
            self._index.add(state.owner, text)
            state.reference = text[:REFERENCE_TOKENS]

    def follow(self, request: Request) -> None:
        """Gives a request that has gained tokens a new reference, if its own no longer serves."""
        state = request.draft_state
        key = request.tokens[-_KEY_TOKENS:]
        found = self._index.find(state.owner, key)
        if len(found) <= _KEY_TOKENS:
            return
        ahead = _tokens_after(key, state.reference)
        if ahead < min(_LEAST_AHEAD, len(found) - _KEY_TOKENS):
            state.reference = found

    def finish(self, request: Request) -> None:
        """Offers a request's output, with the end of its prompt, to those that come later."""
        state = request.draft_state
        if self._keeps_outputs:
            start = max(state.prompt_length - _KEY_TOKENS, 0)
            self._index.add(state.owner, request.tokens[start:])


@functools.lru_cache(maxsize=1024)
def _owner_of(salt: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(salt, digest_size=8).digest(), signed=True)


def _tokens_after(key: list[int], text: list[int]) -> int:
    """How many follow the key's first occurrence in the text, or 0 if it has none."""
    start = "".join(map(chr, text)).find("".join(map(chr, key)))
    return 0 if start < 0 else len(text) - start - len(key)
