"""Two random-weight models and a byte tokenizer, for trying the engine with no download."""

import dataclasses

import tokenizers

from nebulajax.models.rope import Rope
from nebulajax.models.spec import ModelSpec
from nebulajax.models.tokenizer import Tokenizer

EOS_TOKEN_ID = 257

_TARGET = ModelSpec(
    layers=3,
    hidden_size=64,
    mlp_size=128,
    heads=4,
    kv_heads=2,
    head_dim=16,
    vocab_size=258,
    max_positions=2048,
    norm_epsilon=1e-6,
    qk_norm=True,
    tied_embeddings=False,
    rope=Rope(theta=10_000.0),
)

SPECS = {"random:tiny": _TARGET, "random:tiny-draft": dataclasses.replace(_TARGET, layers=2)}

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
    return Tokenizer(backend=backend, chat_template=_CHAT_TEMPLATE, named_tokens={})
