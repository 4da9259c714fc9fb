"""Text to token ids and back, with the tokenizer and chat template that transformers loads."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from nebulajax.errors import ConfigError, RequestError, one_line
from nebulajax.text.chat import Turn, apply_template
from nebulajax.text.transformers_import import load_transformers

# All that transformers may read for one.
TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/*"),
)


class Tokenizer:
    def __init__(self, loaded: Any) -> None:
        """`loaded` is transformers' own."""
        self.loaded = loaded
        self.backend: tokenizers.Tokenizer = loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self._added = {each.content: n for n, each in loaded.added_tokens_decoder.items()}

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
        self, messages: Sequence[Turn], variables: Mapping[str, Any], context: int
    ) -> list[int]:
        """The prompt for the assistant's next turn."""
        text = apply_template(self.loaded, messages, variables)
        token_ids = self.encode(text, context, add_special_tokens=False)
        if getattr(self.loaded, "sanitize_control_tokens", False):  # The text cannot show it.
            return apply_template(self.loaded, messages, variables, tokenize=True)
        return token_ids

    def tag_id(self, tag: str) -> int | None:
        """If the tag was added to the vocabulary as one token."""
        return self._added.get(tag)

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


def read_tokenizer(folder: Path, config: Any) -> Tokenizer:
    """`config` is transformers' own. No code from the folder is run."""
    auto, remedy = load_transformers().AutoTokenizer, "save its tokenizer.json beside the weights"
    try:
        tokenizer = Tokenizer(auto.from_pretrained(folder, config=config, trust_remote_code=False))
    except Exception as error:  # Each reader has its own.
        raise ConfigError(f"cannot read its tokenizer ({one_line(error)}); {remedy}") from None
    if tokenizer.backend.get_vocab_size() <= len(tokenizer.loaded.added_tokens_decoder):
        raise ConfigError(f"it has no tokenizer; {remedy}")
    return tokenizer
