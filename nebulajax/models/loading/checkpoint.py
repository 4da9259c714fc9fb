"""Opens a Hugging Face id, a folder or a GGUF file, without loading its weights."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import llguidance

from nebulajax.errors import ConfigError
from nebulajax.models.configs import overridden, read_config
from nebulajax.models.loading.built_in import (
    EOS_TOKEN_ID,
    KNOWN_CONFIGS,
    TINY_CONFIGS,
    byte_tokenizer,
)
from nebulajax.models.loading.declared_quantization import quantization_beside, quantization_of
from nebulajax.models.loading.fingerprints import digest_of
from nebulajax.models.loading.folder import Folder
from nebulajax.models.loading.formats.gguf import config as gguf_config
from nebulajax.models.loading.formats.gguf import tokenizer as gguf_tokenizer
from nebulajax.models.loading.gguf_files import GgufFiles
from nebulajax.models.loading.gguf_model import (
    GgufModel,
    in_files,
    naming_damage,
    with_rope_divisors,
)
from nebulajax.models.loading.gguf_names import find_gguf
from nebulajax.models.loading.inventory import (
    declared_schemes,
    find_weights,
    has_quantized_tensors,
)
from nebulajax.models.loading.weights import Weights
from nebulajax.models.spec import ModelSpec, is_delicate
from nebulajax.text.grammar import Vocabulary
from nebulajax.text.tokenizer import TOKENIZER_FILES, UNBOUNDED, Tokenizer, read_tokenizer

OpenedT = TypeVar("OpenedT")

SAMPLING_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

_SAMPLE_TEXT = "It's 12345 o'clock,\n\n  CamelCase \u732b"  # It shows how a tokenizer splits.


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]  # As in `config.json`.
    weights: Weights
    tokenizer: Tokenizer
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    folder: Path | None = None  # Random weights have none, and nor has a GGUF file.

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(
            tokenizer_json=self.tokenizer.json,
            size=max(self.weights.spec.vocab_size, self.tokenizer.backend.get_vocab_size()),
            eos_token_ids=tuple(sorted(self.eos_token_ids)),
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """It differs if its weights, its arithmetic, its tokenizer or its stop tokens do."""
        return digest_of(self.weights.fingerprint, self.text_fingerprint)

    @property
    def text_fingerprint(self) -> str:
        """Of its tokens, and not of their JSON, which another version of a library may respell."""
        tokenizer = self.tokenizer
        stop_tokens = sorted(self.eos_token_ids)

        def digest() -> str:
            tokens = sorted(tokenizer.backend.get_vocab().items(), key=lambda item: item[1])
            return digest_of(tokens, tokenizer.encode(_SAMPLE_TEXT, UNBOUNDED), stop_tokens)

        return tokenizer.remembered(("fingerprint", stop_tokens), str, digest)

    @property
    def has_token_bytes(self) -> bool:
        """Whether `grammar_tokens` is there, which takes a second to find out."""
        question = ("bytes", self.vocabulary, llguidance.get_version())
        return self.tokenizer.remembered(question, bool, lambda: self.grammar_tokens is not None)

    @functools.cached_property
    def grammar_tokens(self) -> llguidance.LLTokenizer | None:
        return self.vocabulary.load()

    def token_bytes(self, token: int) -> bytes:
        """One token's own, which need not be whole characters."""
        tokens = self.grammar_tokens
        if tokens is None or tokens.is_special_token(token):
            return self.tokenizer.decode([token], skip_special_tokens=False).encode()
        return tokens.decode_bytes([token])


_opened = contextvars.ContextVar[dict[str, Any]]("opened")


@contextlib.contextmanager
def opening_each_once() -> Iterator[None]:
    """For one start, which opens each model many times. A later one must see what has changed."""
    opened: dict[str, Any] = {}
    token = _opened.set(opened)
    try:
        yield
    finally:
        opened.clear()  # A thread that was started meanwhile may have inherited it.
        _opened.reset(token)


def opened_once(facts: object, open_it: Callable[[], OpenedT]) -> OpenedT:
    """Within `opening_each_once`, it gives again what it gave for the same `facts`."""
    opened = _opened.get({})
    key = repr(facts)
    if key not in opened:
        opened[key] = open_it()
    return opened[key]


def open_checkpoint(
    name: str,
    *,
    dummy: bool = False,
    changes: Mapping[str, Any] | None = None,
    tokenizer: str | None = None,
) -> Checkpoint:
    """`name` is a folder, a Hugging Face id, a GGUF file, or one of the built-in random models.

    A dummy has the model's shape and type, with random weights and a token for each byte.
    `changes` are to its `config.json`, and `tokenizer` names a folder or id to take that from.
    """
    facts = (name, dummy, changes, tokenizer)
    return opened_once(facts, lambda: _open(name, changes, tokenizer, dummy=dummy))


def _open(
    name: str, changes: Mapping[str, Any] | None, tokenizer: str | None, *, dummy: bool
) -> Checkpoint:
    try:
        if name not in KNOWN_CONFIGS and (files := find_gguf(name)):
            return _read_gguf(files, changes, tokenizer, dummy=dummy)
        if not dummy and name not in TINY_CONFIGS:
            return _read_folder(Folder(name), changes, tokenizer)
        given = KNOWN_CONFIGS.get(name) or Folder(name).read_json("config.json")
        given = overridden(given, changes)
        dtype = given.get("dtype") or given.get("torch_dtype")
        (_, spec) = read_config(given)
        schemes = declared_schemes(spec, quantization_of(given))
        weights = Weights(
            spec=spec,
            dtype=dtype if dtype in ("float16", "float32") else "bfloat16",
            schemes={
                name: own
                for name, own in schemes.items()
                if ".layers." in name and not is_delicate(name)
            },
        )
        return _dummy(given, weights, tokenizer)
    except ConfigError as error:
        raise ConfigError(f"Cannot load model {name!r}: {error}.") from None


def _dummy(given: dict[str, Any], weights: Weights, tokenizer: str | None) -> Checkpoint:
    if tokenizer:
        return Checkpoint(given, weights, *_borrowed_text(tokenizer, weights.spec))
    return Checkpoint(given, weights, byte_tokenizer(), frozenset([EOS_TOKEN_ID]))


def _read_folder(
    folder: Folder, changes: Mapping[str, Any] | None, tokenizer: str | None
) -> Checkpoint:
    """The weights come last, so that a model which cannot be used is refused before they do."""
    config, spec = read_config(given := overridden(folder.read_json("config.json"), changes))
    declared_schemes(spec, settings := quantization_of(given))
    config.name_or_path = folder.id  # By which transformers mends some tokenizers.
    text, endings = _borrowed_text(tokenizer, spec) if tokenizer else _text(folder, spec, config)
    folder.fetch("generation_config.json")
    generation = folder.read_json("generation_config.json", optional=True)
    endings |= _endings(spec, given, given.get("text_config") or {}, generation)
    defaults = {e: generation[e] for e in SAMPLING_NAMES if generation.get(e) is not None}
    form, paths = folder.weight_files()
    if not settings and has_quantized_tensors(form, paths):
        settings = quantization_beside(folder)
    weights = find_weights(spec, form, paths, settings)
    return Checkpoint(given, weights, text, endings, defaults, folder.path)


def _text(folder: Folder, spec: ModelSpec, config: Any = None) -> tuple[Tokenizer, frozenset[int]]:
    """Chat fine-tunes of a base model often name their end of turn only in the tokenizer."""
    folder.fetch("generation_config.json", *TOKENIZER_FILES)
    # Models that also see have had their template in a file of the processor's.
    template = folder.read_json("chat_template.json", optional=True).get("chat_template")
    names_its_class = "tokenizer_class" in folder.read_json("tokenizer_config.json", optional=True)
    tokenizer = read_tokenizer(folder.path, config, template, names_its_class=names_its_class)
    generation = folder.read_json("generation_config.json", optional=True)
    return tokenizer, _endings(spec, {"eos_token_id": tokenizer.loaded.eos_token_id}, generation)


def open_tokenizer(name: str) -> Tokenizer:
    """That of a folder or an id, which need have no model."""
    try:
        folder = Folder(name, "tokenizer_config.json")
        folder.fetch("config.json", *TOKENIZER_FILES)
        return read_tokenizer(folder.path, None, None, names_its_class=False)
    except ConfigError as error:
        raise ConfigError(f"Cannot load the tokenizer {name!r}: {error}.") from None


def _borrowed_text(name: str, spec: ModelSpec) -> tuple[Tokenizer, frozenset[int]]:
    try:
        folder = Folder(name, "tokenizer_config.json")
        folder.fetch("config.json")
        tokenizer, endings = _text(folder, spec)
    except ConfigError as error:
        raise ConfigError(f"for the tokenizer {name!r}, {error}") from None
    if tokenizer.backend.get_vocab_size(with_added_tokens=False) > spec.vocab_size:
        raise ConfigError(f"the tokenizer {name!r} has more than its {spec.vocab_size} tokens")
    return tokenizer, endings


def _endings(spec: ModelSpec, *settings: Mapping[str, Any]) -> frozenset[int]:
    named: list[Any] = [each.get("eos_token_id") for each in settings]
    flat = [token for each in named for token in (each if isinstance(each, list) else [each])]
    return frozenset(each for each in flat if each in range(spec.vocab_size))


def _read_gguf(
    files: GgufFiles, changes: Mapping[str, Any] | None, tokenizer: str | None, *, dummy: bool
) -> Checkpoint:
    """All that the headers can show is checked before the files are fetched."""
    with naming_damage():
        model = GgufModel(files.headers())
        given = overridden(model.config(), changes)
        weights = model.describe(read_config(given)[1])
        if dummy:
            return _dummy(given, weights, tokenizer)
        if tokenizer:
            text, endings = _borrowed_text(tokenizer, weights.spec)
        else:
            text, endings = gguf_tokenizer.read_tokenizer(model.metadata)
        defaults = gguf_config.sampling_defaults(model.metadata) | files.sampling_defaults
    weights = with_rope_divisors(in_files(weights, files.fetch()))
    endings |= _endings(weights.spec, changes or {})
    return Checkpoint(given, weights, text, endings, defaults)
