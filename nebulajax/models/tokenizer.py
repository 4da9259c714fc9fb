"""Text to token ids and back."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from nebulajax.errors import RequestError
from nebulajax.models.chat import Message, render_chat


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    chat_template: str | None
    named_tokens: Mapping[str, str]  # `bos_token` and the like, which templates refer to.

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, context: int, *, add_special_tokens: bool = True) -> list[int]:
        """Refuses at once a text that could not fit in `context` tokens, however it were split."""
        if len(text) > context * self._longest_token:
            raise RequestError(
                f"The prompt has {len(text)} characters, but the context holds {context} tokens; "
                "shorten it, or raise max_model_len.",
                "prompt",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt has a lone surrogate at character {error.start}; send valid Unicode.",
                "prompt",
            ) from None
        # Unlike `encode`, the batch form releases the GIL, so a long prompt stalls no stream.
        batch = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return batch[0].ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any], context: int
    ) -> list[int]:
        """The prompt for the assistant's next turn."""
        if self.chat_template is None:
            raise RequestError("This model has no chat template; send a plain prompt.", "messages")
        text = render_chat(self.chat_template, messages, {**self.named_tokens, **variables})
        return self.encode(text, context, add_special_tokens=False)

    def tag_id(self, tag: str) -> int | None:
        """If the tag was added to the vocabulary as one token."""
        return self._added_tokens.get(tag)

    @functools.cached_property
    def _added_tokens(self) -> dict[str, int]:
        return {each.content: n for n, each in self.backend.get_added_tokens_decoder().items()}

    def first_difference(self, other: "Tokenizer") -> str | None:
        """Describes a token that the two map differently. Either may have extra ids at the end."""
        mine, theirs = (
            {token_id: token for token, token_id in each.backend.get_vocab().items()}
            for each in (self, other)
        )
        for token_id in sorted(mine.keys() & theirs.keys()):
            if mine[token_id] != theirs[token_id]:
                return f"id {token_id} is {mine[token_id]!r} and {theirs[token_id]!r}"
        return None
