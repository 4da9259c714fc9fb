"""Turns a stream of tokens into a stream of whole characters that ends at the first stop."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from nebulajax.params import SamplingParams
from nebulajax.text.reasoning import Reasoning
from nebulajax.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 6  # Some tokenizers decode a token differently at the start of a text.


class Detokenizer:
    """Takes one token at a time, so the result cannot depend on how rounds group them."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        is_chat: bool = False,
    ) -> None:
        self.stopped = ""  # The stop string that it has met.
        self._reasoning = None
        self._tags = {}
        markup = tokenizer.markup
        if is_chat:
            self._reasoning = Reasoning(markup, is_thinking=tokenizer.is_thinking(prompt))
            self._tags = {token: tag for tag, token in tokenizer.tag_ids.items()}
        self._backend = tokenizer.backend
        self._skips = params.skip_special_tokens
        self._stops = params.stop_strings
        self._keeps_stop = params.include_stop_str_in_output
        # One that names a tag is meant for the reasoning.
        self._early_stops = [
            stop for stop in self._stops if markup.THINK in stop or markup.END_THINK in stop
        ]
        self._stop_starts = {stop[0] for stop in self._stops}
        self._tokens_until_stops = params.min_tokens
        self._stream = self._stream_after(prompt)
        self._unfinished: list[int] = []  # The stream has given no text for them yet.
        self._held = ""  # It may yet turn out to begin a stop.

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.tokens if self._reasoning else 0

    @property
    def unfinished_characters(self) -> int:
        """Those that it holds back, because the last of them lacks some bytes."""
        text = self._backend.decode(self._unfinished, self._skips)
        return len(text.rstrip("\ufffd")) + 1 if text else 0

    def push(self, token: int) -> str:
        """The text that is now certain."""
        self._tokens_until_stops -= 1
        fresh = self._decode(token)
        before = ""
        if self._reasoning:
            before, fresh = self._reasoning.push(fresh)
        if not self._stops or self._tokens_until_stops >= 0:
            return before + fresh
        before = before and self._release(before, self._early_stops)
        return before if self.stopped or not fresh else before + self._release(fresh, self._stops)

    def finish(self) -> str:
        """Whatever was held back, an unfinished character included."""
        if self.stopped:
            return ""
        rest = self._backend.decode(self._unfinished, self._skips)
        rest = self._reasoning.undecided + rest if self._reasoning else rest
        return (rest and self._release(rest, self._stops)) + self._held

    def _decode(self, token: int) -> str:
        if self._skips and token in self._tags:  # It is kept even where it is a special token.
            text = self._backend.decode(self._unfinished, self._skips) + self._tags[token]
            self._stream = self._stream_after([token])
            self._unfinished = []
            return text
        self._unfinished.append(token)
        try:
            fresh = self._stream.step(self._backend, token)
        except Exception:  # With byte fallback, a stray byte spoils text that was already given.
            fresh = self._backend.decode(self._unfinished, self._skips)
            self._stream = self._stream_after(self._unfinished)
        if fresh is not None:
            self._unfinished.clear()
        return fresh or ""

    def _stream_after(self, tokens: Sequence[int]) -> DecodeStream:
        """Its context must be whole characters."""
        for size in range(1, _CONTEXT_TOKENS):
            text = self._backend.decode(tokens[-size:], self._skips)
            if text and "\ufffd" not in text:
                return DecodeStream(list(tokens[-size:]), self._skips)
        return DecodeStream(skip_special_tokens=self._skips)

    def _release(self, fresh: str, stops: Sequence[str]) -> str:
        text = self._held + fresh
        if found := [(at, len(stop)) for stop in stops if (at := text.find(stop)) >= 0]:
            at, length = min(found)
            self.stopped = text[at : at + length]
            self._held = ""
            return text[: at + length * self._keeps_stop]
        starts = (at for at, character in enumerate(text) if character in self._stop_starts)
        certain = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in stops)),
            len(text),
        )
        self._held = text[certain:]
        return text[:certain]
