"""How a byte-level tokenizer cuts a text into words. A GGUF file only names its rule."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    takes_whole_words: bool = False  # A word that is a token is not put together by merges.
    adds_bos: bool = False  # If the file does not say.
    composes_accents: bool = False


_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_WORD_WITH_MARKS = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED_WORD = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_SIGNS = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORD}|{_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORD}|{_DIGIT}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN3_5 = rf"{_WORD_WITH_MARKS}|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|{_DIGIT}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED_WORD}{_CONTRACTION}?|{_DIGITS}|{_SIGNS}[\r\n/]*|{_SPACES}"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, _DIGIT)
_DEEPSEEK = (r"[\r\n]", r"\s?\p{LC}+", rf"\s?{_DEEPSEEK_SIGNS}+", r"\s+\z", _EAST_ASIAN, r"\p{N}+")

_BY_NAMES = {
    "llama-bpe llama3 llama-v3 falcon3": Splitting(
        (_LLAMA3,), takes_whole_words=True, adds_bos=True
    ),
    "smaug-bpe": Splitting((_LLAMA3,), takes_whole_words=True),
    "dbrx": Splitting((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen": Splitting((_QWEN2,), composes_accents=True),
    "qwen35": Splitting((_QWEN3_5,)),
    "tekken pixtral": Splitting((_TEKKEN,), takes_whole_words=True, adds_bos=True),
    "gpt-4o": Splitting((_GPT4O,), takes_whole_words=True),
    "smollm refact starcoder command-r": Splitting((_DIGIT, _GPT2)),
    "gpt-2 mpt granite-docling": Splitting((_GPT2,)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
    "deepseek-llm": Splitting(_DEEPSEEK),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
