"""The tokenizer and chat template in a GGUF file. The file only names its rule for splitting."""

import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import tokenizers
import xxhash
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from nebulajax.caches import remembered
from nebulajax.errors import ConfigError
from nebulajax.models.loading.formats.gguf.splitting import SPLITTINGS
from nebulajax.models.loading.formats.gguf.stop_tokens import find_stop_tokens
from nebulajax.text.tokenizer import Tokenizer
from nebulajax.text.transformers_import import load_transformers
from nebulajax.version import source_digest

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)

# After Phi-3's other special tokens, the spaces that follow are dropped.
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")
_KEYS_READ = ("tokenizer.", "general.name")


class _Built(NamedTuple):
    json: str
    named_tokens: dict[str, str]
    stop_tokens: frozenset[int]


def read_tokenizer(metadata: Mapping[str, Any]) -> tuple[Tokenizer, frozenset[int]]:
    """Also gives the ids that end an answer."""
    read = {key: value for key, value in metadata.items() if key.startswith(_KEYS_READ)}
    digest = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(read))
    facts = (digest, tokenizers.__version__, source_digest())
    built = remembered(facts, _Built, lambda: _build(read))
    # Given an object, transformers would copy it, which takes longer than reading it does.
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        file.write(built.json.encode())
        file.flush()
        loaded = load_transformers().PreTrainedTokenizerFast(
            tokenizer_file=file.name, chat_template=_templates(metadata), **built.named_tokens
        )
    return Tokenizer(loaded), built.stop_tokens


def _build(metadata: Mapping[str, Any]) -> _Built:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    build = {"gpt2": _of_bytes, "llama": _of_scored_pieces, "gemma4": _of_merged_pieces}.get(
        own.get("model", "")
    )
    if not build:
        raise ConfigError(f"its tokenizer, {own.get('model')}, is not implemented")
    tokens = list(own["tokens"])
    kinds = own.get("token_type") or [_NORMAL] * len(own["tokens"])
    while kinds[len(tokens) - 1] == _UNUSED:  # They only pad the embedding.
        tokens.pop()
    vocab = {token: place for place, token in enumerate(tokens)}
    backend, adds_bos = build(own, vocab)
    stop_tokens = find_stop_tokens(own, vocab)
    # Converters forget to mark them. But Qwen's `</s>` is ordinary text, which a prompt may hold.
    templates = str(_templates(metadata))
    kinds = [
        _CONTROL if place in stop_tokens and (token != "</s>" or token in templates) else kind
        for place, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
    ]
    model_name = str(metadata.get("general.name")).lower()
    is_phi3 = "phi-3" in model_name or "phi3" in model_name
    added = [
        AddedToken(
            token,
            special=kind != _USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in _KEEP_SPACES,
        )
        for token, kind in zip(tokens, kinds, strict=False)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    backend.add_tokens(added)
    ids = {name: own.get(f"{name}_token_id", -1) for name in ("bos", "eos")}
    ids = {name: place for name, place in ids.items() if place in range(len(tokens))}
    adds = {"bos": own.get("add_bos_token", adds_bos), "eos": own.get("add_eos_token")}
    adds["bos"] |= build is _of_merged_pieces  # Early Gemma 4 files wrongly say that it has none.
    before, after = ([name] * bool(adds[name] and name in ids) for name in adds)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(name, ids[name]) for name in before + after],
    )
    named_tokens = {f"{name}_token": tokens[place] for name, place in ids.items()}
    return _Built(backend.to_str(), named_tokens, frozenset(stop_tokens))


def _templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    usual = metadata.get("tokenizer.chat_template")
    names = metadata.get("tokenizer.chat_templates", ())
    named = {name: metadata[f"tokenizer.chat_template.{name}"] for name in names}
    return named | {"default": usual} if named and usual else usual


def _of_bytes(own: Mapping[str, Any], vocab: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """Also says whether a text starts with a special token, where the file does not."""
    if not (splitting := SPLITTINGS.get(own.get("pre", ""))):
        raise ConfigError(
            f"its tokenizer's splitting rule, {own.get('pre', 'which it does not name')}, is not "
            f"implemented, only {', '.join(SPLITTINGS)}"
        )
    model = tokenizers.models.BPE(vocab, _merges(own), ignore_merges=splitting.takes_whole_words)
    backend = tokenizers.Tokenizer(model)
    splits = [
        pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        for pattern in splitting.patterns
    ]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    if own.get("normalizer.nfc", splitting.composes_accents):
        backend.normalizer = normalizers.NFC()
    return backend, splitting.adds_bos


def _merges(own: Mapping[str, Any]) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in own["merges"]]


def _of_scored_pieces(
    own: Mapping[str, Any], vocab: dict[str, int]
) -> tuple[tokenizers.Tokenizer, bool]:
    """SentencePiece joins the pair that makes the piece of the highest score."""
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocab, key=lambda piece: -own["scores"][vocab[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    return _of_pieces(own, vocab, merges, adds_space=own.get("add_space_prefix", True)), True


def _of_merged_pieces(
    own: Mapping[str, Any], vocab: dict[str, int]
) -> tuple[tokenizers.Tokenizer, bool]:
    return _of_pieces(own, vocab, _merges(own), adds_space=False), True


def _of_pieces(
    own: Mapping[str, Any], vocab: dict[str, int], merges: list[Any], *, adds_space: bool
) -> tokenizers.Tokenizer:
    """Its tokens are characters, with a sign for a space. Only a rare one is spelled in bytes."""
    unknown = own["tokens"][own.get("unknown_token_id", 0)]
    model = tokenizers.models.BPE(
        vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend
