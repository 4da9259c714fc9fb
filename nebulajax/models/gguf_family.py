"""What a family says of its GGUF files, and the settings that most of them share.

The facts are from llama.cpp's converter. Where it writes nothing of a setting, a family takes the
value that its published models have.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.conversions import Conversion
from nebulajax.models.spec import LayerSpec

Config = dict[str, Any]
# Each is a stored tensor's name, and then those of ours that it holds, end to end. A name may leave
# off its `.weight` or `.bias`, and within a layer it leaves off the layer's.
Names = tuple[tuple[str, ...], ...]

_YARN = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}


class GgufSettings:
    """A file's settings under its architecture's name. It notes which of them are read."""

    def __init__(self, metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        prefix = f"{metadata['general.architecture']}."
        self.shapes = shapes  # Of the tensors, by their stored names.
        self._values = {
            key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)
        }
        self._unread = set(self._values)
        self._usual: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise ConfigError(f"its metadata lacks {key}; convert the model again")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self._values.get(key, default)

    def by_layer(self, key: str, default: Any = None) -> list[Any]:
        """For a setting that is one value, or a list with one for each layer."""
        value = self.get(key, default)
        return value if isinstance(value, list) else [value] * self["block_count"]

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise ConfigError(f"its tensors lack {name}; convert the model again")
        return self.shapes[name]

    def ignore(self, *prefixes: str) -> None:
        """For settings that change nothing here."""
        self._unread = {key for key in self._unread if not key.startswith(prefixes)}

    def expect(self, usual: Mapping[str, Any]) -> None:
        """For settings that are implemented with one value, unless the family reads them."""
        self._usual |= usual

    def refuse_unread(self) -> None:
        """A setting that we do not know may change the arithmetic."""
        for key in sorted(self._unread):
            if self._values[key] != self._usual.get(key):
                raise ConfigError(f"its setting {key}={self._values[key]!s:.40} is not implemented")


def no_conversion(layer: LayerSpec, name: str) -> Conversion | None:
    return None


def interleaved_rope(layer: LayerSpec, name: str) -> Conversion | None:
    """For families whose files have each rotating pair of queries and keys side by side."""
    if not (attention := layer.attention):
        return None
    heads = {"self_attn.q_proj": attention.heads, "self_attn.k_proj": attention.kv_heads}
    count = heads.get(name.rpartition(".")[0])
    return Conversion(swapped=(count, attention.head_dim // 2, 2, 1)) if count else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GgufFamily:
    read_config: Callable[[GgufSettings], Config]  # As in the `config.json` that was converted.
    names: Names = ()  # Besides those that most families have.
    head_names: Names = ()  # Of its MTP head, outside that head's layer.
    conversion: Callable[[LayerSpec, str], Conversion | None] = no_conversion  # By our name.


def plain_config(settings: GgufSettings, model_type: str) -> Config:
    """Llama's settings."""
    hidden = settings["embedding_length"]
    heads = settings["attention.head_count"]
    head_dim = settings.get("attention.key_length") or hidden // heads
    settings.ignore("vocab_size", "rope.scaling.finetuned")
    settings.expect({"attention.value_length": head_dim, "rope.dimension_count": head_dim})
    settings.expect({"attention.causal": True, "expert_count": 0, "expert_used_count": 0})
    return {
        "model_type": model_type,
        "num_hidden_layers": settings["block_count"],
        "max_position_embeddings": settings["context_length"],
        "hidden_size": hidden,
        "intermediate_size": settings.by_layer("feed_forward_length", hidden)[0],
        "num_attention_heads": heads,
        "num_key_value_heads": settings.by_layer("attention.head_count_kv", heads)[0],
        "head_dim": head_dim,
        "rms_norm_eps": settings["attention.layer_norm_rms_epsilon"],
        "vocab_size": settings.shape_of("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in settings.shapes,
        "attention_bias": "blk.0.attn_output.bias" in settings.shapes,
        "mlp_bias": "blk.0.ffn_down.bias" in settings.shapes,
        "rope_parameters": _rope_parameters(settings),
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),  # The tokenizer's serve.
    }


def _rope_parameters(settings: GgufSettings) -> Config:
    factor = settings.get("rope.scaling.factor")
    scaling = settings.get("rope.scaling.type", "linear" if factor else "none")
    yarn = {name: value for key, name in _YARN.items() if (value := settings.get(key)) is not None}
    settings.expect({"rope.scaling.yarn_ext_factor": 1.0})
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 1e4)}
    if scaling != "none":
        rope |= {"rope_type": scaling, "factor": factor}
    if scaling == "yarn":
        rope |= yarn
    if sections := settings.get("rope.dimension_sections"):
        rope["mrope_section"] = sections[:3]

    # The converter writes either of two settings under one key. `attention_factor` replaces YaRN's
    # own, which is above 1, and `attn_factor` scales that down.
    either = settings.get("rope.scaling.yarn_attn_factor", 1.0)
    either = either if scaling == "yarn" else 1.0
    product = either * settings.get("rope.scaling.attn_factor", 1.0)
    if product != 1:
        rope["attention_factor" if either > 1 else "attn_factor"] = product
    return rope


def window_layer_types(settings: GgufSettings, period: int) -> list[str]:
    """Unless the file says otherwise, the last layer of every `period` has no window."""
    pattern = settings.get("attention.sliding_window_pattern", period)
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in range(settings["block_count"])]
    return ["sliding_attention" if has_window else "full_attention" for has_window in pattern]


def rope_by_layer_type(settings: GgufSettings, config: Config) -> Config:
    """For a model whose windowed layers have frequencies of their own, which are never scaled."""
    windowed = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 1e4)}
    return {"full_attention": config["rope_parameters"], "sliding_attention": windowed}
