"""Turns a stream of tokens into a stream of whole characters that ends at the first stop."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from nebulajax.params import SamplingParams
from nebulajax.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 6  # Some tokenizers decode a token differently at the start of a text.


class Detokenizer:
    """Takes one token at a time, so the result cannot depend on how rounds group them."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self.stopped = False
        self._backend, self._skips = tokenizer.backend, params.skip_special_tokens
        self._stops, self._keeps_stop = params.stop_strings, params.include_stop_str_in_output
        self._stop_starts = {stop[0] for stop in self._stops}
        self._tokens_until_stops = params.min_tokens
        self._stream = self._stream_after(prompt)
        self._unfinished: list[int] = []  # The stream has given no text for them yet.
        self._held = ""  # It may yet turn out to begin a stop.

    def push(self, token: int) -> str:
        """The text that is now certain."""
        self._unfinished.append(token)
        self._tokens_until_stops -= 1
        try:
            fresh = self._stream.step(self._backend, token)
        except Exception:  # With byte fallback, a stray byte spoils text that was already given.
            fresh = self._backend.decode(self._unfinished, self._skips)
            self._stream = self._stream_after(self._unfinished)
        if fresh is None:
            return ""
        self._unfinished.clear()
        return self._release(fresh) if self._stops and self._tokens_until_stops < 0 else fresh

    def finish(self) -> str:
        """Whatever was held back, an unfinished character included."""
        if self.stopped:
            return ""
        return self._release(self._backend.decode(self._unfinished, self._skips)) + self._held

    def _stream_after(self, tokens: Sequence[int]) -> DecodeStream:
        """Its context must be whole characters."""
        for size in range(1, _CONTEXT_TOKENS):
            text = self._backend.decode(tokens[-size:], self._skips)
            if text and "\ufffd" not in text:
                return DecodeStream(list(tokens[-size:]), self._skips)
        return DecodeStream(skip_special_tokens=self._skips)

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
