"""The shapes of the named configs' models, so that checks and benchmarks need no download."""

import dataclasses

from nebulajax.models.rope import Rope
from nebulajax.models.spec import ModelSpec

_QWEN3 = ModelSpec(
    layers=28,
    hidden_size=1024,
    mlp_size=3072,
    heads=16,
    kv_heads=8,
    head_dim=128,
    vocab_size=151_936,
    max_positions=40_960,
    norm_epsilon=1e-6,
    qk_norm=True,
    tied_embeddings=True,
    rope=Rope(theta=1e6),
)
_SMOLLM2 = ModelSpec(
    layers=30,
    hidden_size=576,
    mlp_size=1536,
    heads=9,
    kv_heads=3,
    head_dim=64,
    vocab_size=49_152,
    max_positions=8192,
    norm_epsilon=1e-5,
    qk_norm=False,
    tied_embeddings=True,
    rope=Rope(theta=1e5),
)

SPECS = {
    "Qwen/Qwen3-0.6B": _QWEN3,
    "Qwen/Qwen3-1.7B": dataclasses.replace(_QWEN3, hidden_size=2048, mlp_size=6144),
    "Qwen/Qwen3-8B": dataclasses.replace(
        _QWEN3, layers=36, hidden_size=4096, mlp_size=12_288, heads=32, tied_embeddings=False
    ),
    "Qwen/Qwen3-32B": dataclasses.replace(
        _QWEN3, layers=64, hidden_size=5120, mlp_size=25_600, heads=64, tied_embeddings=False
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": _SMOLLM2,
    "HuggingFaceTB/SmolLM2-360M-Instruct": dataclasses.replace(
        _SMOLLM2, layers=32, hidden_size=960, mlp_size=2560, heads=15, kv_heads=5
    ),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": dataclasses.replace(
        _SMOLLM2,
        layers=24,
        hidden_size=2048,
        mlp_size=8192,
        heads=32,
        kv_heads=32,
        rope=Rope(theta=130_000.0),
    ),
}
