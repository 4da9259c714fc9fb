"""The tokens that end an answer, as llama.cpp finds them.

A file keeps one id for each purpose, where `generation_config.json` lists several. So the rest are
known by their text.
"""

from collections.abc import Mapping
from typing import Any

_OF_TURNS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
}
_OF_TEXTS = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"}
_OF_TEXTS |= {"<\uff5cend\u2581of\u2581sentence\uff5c>"}
# Code models end a file with these. Each purpose has one: the file's, or else one by its text.
_OF_FILES = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def find_stop_tokens(settings: Mapping[str, Any], vocab: Mapping[str, int]) -> set[int]:
    """`settings` are the file's under `tokenizer.ggml`."""
    texts = (_OF_TURNS | _OF_TEXTS) & vocab.keys()
    for purpose, usual in _OF_FILES.items():
        if f"{purpose}_token_id" not in settings:
            texts.update([text for text in usual if text in vocab][:1])
    purposes = ("eos", "eot", "eom", *_OF_FILES)
    named = {settings.get(f"{purpose}_token_id", -1) for purpose in purposes} & set(vocab.values())
    stop_tokens = named | {vocab[text] for text in texts}
    if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
        stop_tokens.discard(vocab.get("<|end|>"))  # There it only ends one message of a reply.
    if "<|tool_response>" in texts:
        stop_tokens.discard(vocab.get("</s>"))  # For Gemma 4 it is HTML.
    return stop_tokens
