"""Text to token ids and back, with the tokenizer and chat template that transformers loads."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tokenizers
import xxhash

from nebulajax.caches import remembered
from nebulajax.errors import ConfigError, ContextError, RequestError, one_line
from nebulajax.text.chat.messages import Turn
from nebulajax.text.chat.prompt import ChatPrompt, render_chat
from nebulajax.text.markups import markup_of
from nebulajax.text.transformers_import import load_transformers
from nebulajax.version import source_digest

ValueT = TypeVar("ValueT")

# All that transformers may read for one.
TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/*"),
    *("chat_template.json", "tekken.json"),
)

UNBOUNDED = 2**30  # As a context, for a text that need not fit.

_LARGE_VOCABULARY = 10_000
_TEKKEN = "tekken.json"
_TAIL_TOKENS = 32  # Enough for a template's opening of a turn, even byte by byte.
_LONG_TEXT = 1 << 18  # Characters. Tokenizing takes a hundred bytes for each.


class Tokenizer:
    def __init__(self, loaded: Any, variables: Mapping[str, Any] | None = None) -> None:
        """`loaded` is transformers' own. Its template gets `variables`, unless a chat sets them."""
        self.loaded = loaded
        self._variables = variables or {}
        self.backend: tokenizers.Tokenizer = loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.longest_context = UNBOUNDED  # Its model's, so that an error gives a remedy that works.
        self.markup = markup_of(loaded.chat_template)
        added = {each.content: n for n, each in loaded.added_tokens_decoder.items()}
        # The markup's tags that are one token each.
        self.tag_ids = {tag: added[tag] for tag in self.markup.tags if tag in added}

    @functools.cached_property
    def json(self) -> str:
        return self.backend.to_str()

    def remembered(self, question: object, kind: Any, answer: Callable[[], ValueT]) -> ValueT:
        """For an answer that walks the whole vocabulary, which a start should not wait for."""
        if self.backend.get_vocab_size(with_added_tokens=False) < _LARGE_VOCABULARY:
            return answer()
        return remembered((question, self.digest, source_digest()), kind, answer)

    @functools.cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.json.encode())

    @functools.cached_property
    def _longest_token(self) -> int:
        return self.remembered("longest", int, lambda: max(map(len, self.backend.get_vocab())))

    def encode(
        self,
        text: str,
        context: int,
        *,
        add_special_tokens: bool = True,
        must_fit: bool = False,
        is_truncated: bool = False,
    ) -> list[int]:
        """Refuses at once a text that could not fit in `context` tokens, however it were split.

        With `must_fit`, it also gives up on a long one as soon as a part of it is too much. If it
        `is_truncated` later, nothing is refused, and only enough of its end is tokenized.
        """
        if len(text) > context * self._longest_token and not is_truncated:
            raise self.too_long(context, f"{len(text)} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt has a lone surrogate at character {error.start}; send valid Unicode.",
                "prompt",
            ) from None
        size = max(_LONG_TEXT, 8 * context)
        while (must_fit or is_truncated) and size < len(text):
            token_ids = self._encode(text[-size:] if is_truncated else text[:size])
            if len(token_ids) > context + self._longest_token:
                if is_truncated:
                    return token_ids
                raise self.too_long(context, f"{len(text)} characters")
            size *= 2
        return self._encode(text, add_special_tokens=add_special_tokens)

    def too_long(self, context: int, size: str) -> ContextError:
        return ContextError.of(context, size, can_grow=context < self.longest_context)

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Unlike `encode`, the batch form releases the GIL, so a long prompt stalls no stream."""
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def tail(self, token_ids: Sequence[int]) -> str:
        """It shows whether the template has already opened or closed the reasoning."""
        return self.decode(token_ids[-_TAIL_TOKENS:], skip_special_tokens=False).rstrip()

    def is_thinking(self, prompt: Sequence[int]) -> bool:
        return self.tail(prompt).endswith(self.markup.THINK)

    def template_reads(self, variable: str) -> bool:
        templates = self.loaded.chat_template or ""
        return variable in (
            "".join(templates.values()) if isinstance(templates, dict) else templates
        )

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def encode_chat(
        self,
        messages: Sequence[Turn],
        variables: Mapping[str, Any],
        context: int,
        **options: bool,
    ) -> list[int]:
        """The prompt for the assistant's next turn. `options` are `encode`'s."""
        prompt = self.render_chat(messages, variables)
        token_ids = self.encode(prompt.text, context, **{"add_special_tokens": False} | options)
        return prompt.token_ids or token_ids

    def render_chat(self, messages: Sequence[Turn], variables: Mapping[str, Any]) -> ChatPrompt:
        variables = _with_granites_name(self._variables) | _with_granites_name(variables)
        return render_chat(self.loaded, messages, variables)

    def first_difference(self, other: "Tokenizer") -> str | None:
        """Describes a token that the two map differently. Either may have extra ids at the end."""
        question = ("difference", other.digest)
        return self.remembered(question, str | None, lambda: self._first_difference(other))

    def _first_difference(self, other: "Tokenizer") -> str | None:
        mine, theirs = (
            {token_id: token for token, token_id in each.backend.get_vocab().items()}
            for each in (self, other)
        )
        for token_id in sorted(mine.keys() & theirs.keys()):
            if mine[token_id] != theirs[token_id]:
                return f"id {token_id} is {mine[token_id]!r} and {theirs[token_id]!r}"
        return None


def _with_granites_name(variables: Mapping[str, Any]) -> dict[str, Any]:
    other = {"thinking": variables["enable_thinking"]} if "enable_thinking" in variables else {}
    return {**other, **variables}


def read_tokenizer(
    folder: Path, config: Any, spare_template: str | None, *, names_its_class: bool
) -> Tokenizer:
    """`config` is transformers' own. No code from the folder is run."""
    auto = load_transformers().AutoTokenizer
    remedy = "save its tokenizer.json beside the weights"
    try:
        # Where mistral-common is installed, transformers would take it, and it has no template.
        options = {"trust_remote_code": False, "mistral_format": False}
        loaded = auto.from_pretrained(folder, config=config, **options)
        if not names_its_class and (folder / "tokenizer.json").exists():
            loaded = _as_its_file_has_it(folder, loaded)
        loaded.chat_template = loaded.chat_template or spare_template
        if (folder / _TEKKEN).exists() and not (folder / "tokenizer.json").exists():
            loaded = _from_tekken(folder / _TEKKEN, loaded.chat_template)
        tokenizer = Tokenizer(loaded)
    except Exception as error:  # Each reader has its own.
        raise ConfigError(f"cannot read its tokenizer ({one_line(error)}); {remedy}") from None
    if tokenizer.backend.get_vocab_size() <= len(tokenizer.loaded.added_tokens_decoder):
        raise ConfigError(f"it has no tokenizer; {remedy}")
    return tokenizer


def _as_its_file_has_it(folder: Path, usual: Any) -> Any:
    """Transformers would take the family's `usual` class, which may split a text otherwise."""
    loaded = load_transformers().PreTrainedTokenizerFast.from_pretrained(folder)
    for name in ("bos_token", "eos_token"):
        token = getattr(usual, name)
        if not getattr(loaded, name) and token in loaded.get_added_vocab():
            setattr(loaded, name, token)
    return loaded


def _from_tekken(path: Path, template: str | None) -> Any:
    """Read as any other, Mistral's own file would lack its BOS and EOS.

    It holds no chat template. If the folder has none either, mistral-common can supply one.
    """
    from transformers.integrations.mistral import convert_tekken_tokenizer

    loaded: Any = convert_tekken_tokenizer(str(path), template)
    loaded.add_bos_token = True
    return loaded
