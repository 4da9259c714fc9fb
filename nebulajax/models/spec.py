"""A model's shape, and the tensors that it implies."""

import dataclasses
import math

from nebulajax.errors import ConfigError
from nebulajax.models.rope import Rope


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
    qk_norm: bool = False
    tied_embeddings: bool
    rope: Rope
    biased: tuple[str, ...] = ()  # Those of `self_attn` and `mlp` whose matrices have biases.
    shards: int = 1  # If it is one device's part. The heads and MLP above are then that part's.

    def __post_init__(self) -> None:
        if bad := [name for name, size in vars(self).items() if type(size) is int and size < 1]:
            raise ConfigError(f"config.json gives it no {bad[0]}; repair it")
        if self.heads % self.kv_heads:
            raise ConfigError(
                f"its {self.heads} heads do not divide among {self.kv_heads} KV heads"
            )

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
        own = {f"{name}.weight": shape for name, shape in layer.items()}
        for name, shape in layer.items():
            if name.startswith(self.biased) and len(shape) == 2:
                own[f"{name}.bias"] = shape[:1]
        for index in range(self.layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
        return shapes
