"""A model's shape, read from its `config.json`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.rope import Rope, read_rope

_ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM", "llama": "LlamaForCausalLM"}

# Settings that change the arithmetic, each with the one value that is implemented.
_FIXED_SETTINGS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    norm_epsilon: float
    qk_norm: bool
    tied_embeddings: bool
    rope: Rope
    shards: int = 1  # If it is one device's part. The heads and MLP above are then that part's.

    def shard(self, count: int) -> "ModelSpec":
        for name, size in [("KV heads", self.kv_heads), ("MLP units", self.mlp_size)]:
            if size % count:
                common = math.gcd(self.kv_heads, self.mlp_size)
                fitting = [str(each) for each in range(1, 65) if common % each == 0]
                raise ConfigError(
                    f"target_devices={count} does not divide the model's {size} {name}; use "
                    f"{', '.join(fitting)}."
                )
        parts = {name: getattr(self, name) // count for name in ("heads", "kv_heads", "mlp_size")}
        return dataclasses.replace(self, shards=count, **parts)

    @property
    def vocab_rows(self) -> int:
        return -(-self.vocab_size // self.shards)

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """One token's KV: layers, then each head's key followed by its value, then `head_dim`."""
        return (self.layers, 2 * self.kv_heads, self.head_dim)

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight that the model needs, by its name in a checkpoint."""
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (mlp, hidden),
            "mlp.up_proj": (mlp, hidden),
            "mlp.down_proj": (hidden, mlp),
        }
        if self.qk_norm:
            layer["self_attn.q_norm"] = layer["self_attn.k_norm"] = (self.head_dim,)
        shapes: dict[str, tuple[int, ...]] = {
            "model.embed_tokens.weight": (self.vocab_rows, hidden),
            "model.norm.weight": (hidden,),
        }
        if not self.tied_embeddings:
            shapes["lm_head.weight"] = (self.vocab_rows, hidden)
        for index in range(self.layers):
            shapes |= {f"model.layers.{index}.{name}.weight": layer[name] for name in layer}
        return shapes


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    """Reads a parsed `config.json`, and refuses by name whatever is not implemented."""
    try:
        _refuse_unsupported(config)
        return _read_shape(config)
    except ConfigError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"config.json has a value of the wrong type ({error}); repair it"
        ) from None


def _read_shape(config: Mapping[str, Any]) -> ModelSpec:
    qwen3 = config["model_type"] == "qwen3"
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ConfigError(f"its {heads} query heads do not divide among {kv_heads} KV heads")
    positions = _size(config, "max_position_embeddings")
    rope = read_rope(config)
    return ModelSpec(
        layers=_size(config, "num_hidden_layers"),
        hidden_size=hidden,
        mlp_size=_size(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=_size(config, "head_dim", 128 if qwen3 else hidden // heads),
        vocab_size=_size(config, "vocab_size"),
        max_positions=max(positions, rope.yarn_positions),
        norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
        qk_norm=qwen3,
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        rope=rope,
    )


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    expected = _ARCHITECTURES.get(config.get("model_type", ""))
    found = (config.get("architectures") or [expected or config.get("model_type")])[0]
    if expected is None or found != expected:
        supported = " or ".join(_ARCHITECTURES.values())
        raise ConfigError(f"architecture {found} is not implemented; use a {supported} model")
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "unknown")
        raise ConfigError(f"{method} quantization is not implemented; use the unquantized model")
    for name, implemented in _FIXED_SETTINGS.items():
        if config.get(name) not in (None, implemented):
            raise ConfigError(
                f"{name}={config[name]!r} is not implemented; use a model with {implemented!r}"
            )


def _size(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = config.get(name) or default
    if not isinstance(value, int) or value <= 0:
        raise ConfigError(f"config.json needs a positive whole number for {name}, not {value!r}")
    return value
