"""Turns a stream of tokens into a stream of whole characters that ends at the first stop."""

import functools
from collections.abc import Sequence

from nebulajax.models.tokenizer import Tokenizer
from nebulajax.params import SamplingParams

_CONTEXT_TOKENS = 6  # Some tokenizers decode a token differently at the start of a text.
_INCOMPLETE = "\ufffd"


class TextStream:
    """Takes one token at a time, so the result cannot depend on how rounds group them."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self.stopped = False
        self._decode = functools.partial(
            tokenizer.decode, skip_special_tokens=params.skip_special_tokens
        )
        self._stops, self._keeps_stop = params.stop_strings, params.include_stop_str_in_output
        self._stop_starts = {stop[0] for stop in self._stops}
        self._tokens_until_stops = params.min_tokens
        self._window = list(prompt[-_CONTEXT_TOKENS:])
        self._window_done = len(self._decode(self._window))  # Characters already taken.
        self._shrink_window()
        self._held = ""  # It may yet turn out to begin a stop.

    def push(self, token: int) -> str:
        """The text that is now certain."""
        self._window.append(token)
        self._tokens_until_stops -= 1
        decoded = self._decode(self._window)
        whole = decoded.rstrip(_INCOMPLETE)
        fresh = whole[self._window_done :]
        self._window_done += len(fresh)
        if fresh and whole == decoded and len(self._window) > 2 * _CONTEXT_TOKENS:
            self._shrink_window()
        return self._release(fresh) if self._stops and self._tokens_until_stops < 0 else fresh

    def finish(self) -> str:
        """Whatever was held back, an unfinished character included."""
        if self.stopped:
            return ""
        return self._release(self._decode(self._window)[self._window_done :]) + self._held

    def _shrink_window(self) -> None:
        # It must begin at a whole character: with byte fallback, one stray byte spoils its run.
        for size in range(1, _CONTEXT_TOKENS):
            decoded = self._decode(self._window[-size:])
            if decoded and _INCOMPLETE not in decoded:
                self._window, self._window_done = self._window[-size:], len(decoded)
                return

    def _release(self, fresh: str) -> str:
        text = self._held + fresh
        if found := [(at, len(stop)) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            at, length = min(found)
            return text[: at + length * self._keeps_stop]
        starts = (at for at, character in enumerate(text) if character in self._stop_starts)
        certain = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)),
            len(text),
        )
        self._held = text[certain:]
        return text[:certain]
