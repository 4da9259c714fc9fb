"""Models that need no download: two tiny random ones, and the shapes of well-known ones."""

from typing import Any

import tokenizers

from nebulajax.text.tokenizer import Tokenizer
from nebulajax.text.transformers_import import load_transformers

EOS_TOKEN_ID = 257  # The byte tokenizer's.

_COLUMNS = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
_COLUMNS += ["num_key_value_heads", "tie_word_embeddings", "rope_theta"]
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40_960}
_SMOL = {"model_type": "llama", "vocab_size": 49_152, "max_position_embeddings": 8192}
_SMOL |= {"rms_norm_eps": 1e-5}
_TINY = _QWEN3 | {"vocab_size": 258, "max_position_embeddings": 2048, "head_dim": 16}
_TINY |= {"eos_token_id": EOS_TOKEN_ID}


def _config(family: dict[str, Any], *values: float) -> dict[str, Any]:
    return family | dict(zip(_COLUMNS, values, strict=True))


TINY_CONFIGS = {
    "random:tiny": _config(_TINY, 3, 64, 128, 4, 2, False, 1e4),
    "random:tiny-draft": _config(_TINY, 2, 64, 128, 4, 2, False, 1e4),
}
KNOWN_CONFIGS = TINY_CONFIGS | {
    "Qwen/Qwen3-0.6B": _config(_QWEN3, 28, 1024, 3072, 16, 8, True, 1e6),
    "Qwen/Qwen3-1.7B": _config(_QWEN3, 28, 2048, 6144, 16, 8, True, 1e6),
    "Qwen/Qwen3-8B": _config(_QWEN3, 36, 4096, 12_288, 32, 8, False, 1e6),
    "Qwen/Qwen3-32B": _config(_QWEN3, 64, 5120, 25_600, 64, 8, False, 1e6),
    "HuggingFaceTB/SmolLM2-135M-Instruct": _config(_SMOL, 30, 576, 1536, 9, 3, True, 1e5),
    "HuggingFaceTB/SmolLM2-360M-Instruct": _config(_SMOL, 32, 960, 2560, 15, 5, True, 1e5),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": _config(_SMOL, 24, 2048, 8192, 32, 32, True, 1.3e5),
}
KNOWN_CONFIGS["Qwen/Qwen3-8B-FP8"] = KNOWN_CONFIGS["Qwen/Qwen3-8B"] | {
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}
}
KNOWN_CONFIGS["Qwen/Qwen3-32B-AWQ"] = KNOWN_CONFIGS["Qwen/Qwen3-32B"] | {
    "dtype": "float16",
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
}

_HYBRID = {"model_type": "qwen3_5_text", "max_position_embeddings": 262_144}
_GEMMA3 = {"model_type": "gemma3_text"}
KNOWN_CONFIGS |= {
    "Qwen/Qwen3-30B-A3B": _config(_QWEN3, 48, 2048, 6144, 32, 4, False, 1e6)
    | {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True},
    "Qwen/Qwen3.5-0.8B": _config(_HYBRID, 24, 1024, 3584, 8, 2, True, 1e7)
    | {"linear_num_value_heads": 16},
    "Qwen/Qwen3.5-27B": _config(_HYBRID, 64, 5120, 17_408, 24, 4, False, 1e7)
    | {"linear_num_value_heads": 48, "mtp_num_hidden_layers": 1},
    "google/gemma-3-1b-it": _config(_GEMMA3, 26, 1152, 6912, 4, 1, True, 1e6)
    | {"sliding_window": 512, "max_position_embeddings": 32_768},
    "google/gemma-3-27b-it": _config(_GEMMA3, 62, 5376, 21_504, 32, 16, True, 1e6)
    | {"sliding_window": 1024, "head_dim": 128, "query_pre_attn_scalar": 168},
    "openai/gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
    }
    | {"quantization_config": {"quant_method": "mxfp4"}},
}

_BLOCK_HEAD = _config(_QWEN3, 5, 4096, 12_288, 32, 8, False, 1e6)
_BLOCK_HEAD |= {"target_layer_ids": [1, 9, 17, 25, 33], "mask_token_id": 151_669}
KNOWN_CONFIGS |= {
    "deepseek-ai/dspark_qwen3_8b_block7": _BLOCK_HEAD
    | {"architectures": ["Qwen3DSparkModel"], "block_size": 7},
    "z-lab/Qwen3-8B-DFlash-b16": _BLOCK_HEAD | {"architectures": ["DFlashDraftModel"]},
    "AngelSlim/Qwen3-8B_eagle3": _config(_QWEN3, 1, 4096, 12_288, 32, 8, False, 1e6)
    | {"model_type": "llama", "draft_vocab_size": 32_000},
}

_CHAT_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def byte_tokenizer() -> Tokenizer:
    """One token for each byte, and two special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {symbol: token_id for token_id, symbol in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|turn|>", "<|end|>"])
    wrap = load_transformers().PreTrainedTokenizerFast
    return Tokenizer(wrap(tokenizer_object=backend, chat_template=_CHAT_TEMPLATE))
