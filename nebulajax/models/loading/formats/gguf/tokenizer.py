"""The tokenizer and chat template in a GGUF file. The file only names its rule for splitting."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from nebulajax.errors import ConfigError
from nebulajax.models.loading.formats.gguf.stop_tokens import find_stop_tokens
from nebulajax.text.tokenizer import Tokenizer
from nebulajax.text.transformers_import import load_transformers

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPLITS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "smaug-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2,)),
    "tekken": (_TEKKEN,),
    "smollm": (r"\p{N}", _GPT2),
    "gpt-2": (_GPT2,),
}


def read_tokenizer(metadata: Mapping[str, Any]) -> tuple[Tokenizer, set[int]]:
    """Also gives the ids that end an answer."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    build = {"gpt2": _of_bytes, "llama": _of_pieces}.get(own.get("model", ""))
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
    backend.add_tokens([
        AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
        for token, kind in zip(tokens, kinds, strict=False)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ])  # fmt: skip
    ids = {name: own.get(f"{name}_token_id", -1) for name in ("bos", "eos")}
    ids = {name: place for name, place in ids.items() if place in range(len(tokens))}
    adds = {"bos": own.get("add_bos_token", adds_bos), "eos": own.get("add_eos_token")}
    before, after = ([name] * bool(adds[name] and name in ids) for name in adds)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(name, ids[name]) for name in before + after],
    )
    loaded = load_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_templates(metadata),
        **{f"{name}_token": tokens[ids[name]] for name in adds if name in ids},
    )
    return Tokenizer(loaded), stop_tokens


def _templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    usual = metadata.get("tokenizer.chat_template")
    names = metadata.get("tokenizer.chat_templates", ())
    named = {name: metadata[f"tokenizer.chat_template.{name}"] for name in names}
    return named | {"default": usual} if named and usual else usual


def _of_bytes(own: Mapping[str, Any], vocab: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """Also says whether a text starts with a special token, where the file does not."""
    if not (patterns := _SPLITS.get(own.get("pre", ""))):
        raise ConfigError(
            f"its tokenizer's splitting rule, {own.get('pre', 'which it does not name')}, is not "
            f"implemented, only {', '.join(_SPLITS)}"
        )
    is_tiktoken = patterns[0] in (_LLAMA3, _TEKKEN)  # It takes a whole word if it has one.
    merges = [tuple(each.split(" ")) for each in own["merges"]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, ignore_merges=is_tiktoken))
    splits = [pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    if patterns[0] == _QWEN2:
        backend.normalizer = normalizers.NFC()
    return backend, is_tiktoken


def _of_pieces(own: Mapping[str, Any], vocab: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """SentencePiece joins the pair that makes the piece of the highest score."""
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocab, key=lambda piece: -own["scores"][vocab[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    unknown = own["tokens"][own.get("unknown_token_id", 0)]
    model = tokenizers.models.BPE(
        vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    spaces = int(own.get("add_space_prefix", True))
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * spaces, normalizers.Replace(" ", "▁")]
    )
    joined = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*joined, *[decoders.Strip(" ", 1, 0)] * spaces])
    return backend, True
