"""DFlash, which fills a block of masks in one pass, and DSpark, which adds two small heads to it.

One biases each slot by the token before it, and the other foretells whether it will be accepted.
"""

from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.drafters.common import is_named, layers_of, smaller_vocabulary, tapped_layers
from nebulajax.models.head_parts import HeadSpec, Taps
from nebulajax.models.spec import ModelSpec

IS_IN_TARGET = False


def recognizes(given: dict[str, Any]) -> bool:
    return is_named(given, "dflash", "dspark")


def read_spec(given: dict[str, Any], target: ModelSpec) -> ModelSpec:
    given = given | (given.get("dflash_config") or {})
    given.setdefault("is_causal", given.get("causal"))
    spec = layers_of(given, target)
    is_dspark = is_named(given, "dspark")
    if not spec.attentions[0].normed:  # Speculators builds Qwen3's layers from a Llama's config.
        spec = spec.with_attention(normed="qk")
    _refuse_variants(given, spec)
    hidden = spec.hidden_size
    vocab = smaller_vocabulary(given, target)
    rank = given.get("markov_rank", 256) if is_dspark else 0
    tensors = []
    if rank:
        tensors.append(("model.markov_head.markov_w1.weight", (spec.vocab_size, rank)))
        tensors.append(("model.markov_head.markov_w2.weight", (vocab or spec.vocab_size, rank)))
    inputs = hidden + rank * given.get("confidence_head_with_markov", True)
    if not (is_dspark and given.get("enable_confidence_head", True)):
        inputs = 0
    confidence = [("weight", (1, inputs)), ("bias", (1,))] if inputs else []
    layers = tapped_layers(given, target, spread_taps(len(target.layers), len(spec.layers)))
    head = HeadSpec(
        kind="dflash",
        taps=Taps(layers=layers, size=hidden, norms=("projected",), epsilon=spec.norm_epsilon),
        tensors=(*tensors, *((f"model.confidence_head.proj.{n}", e) for n, e in confidence)),
        draft_vocab_size=vocab,
        block=given.get("block_size", 16),
        first_slot=int(not given.get("sample_from_anchor", is_dspark)),
        mask_token=given["mask_token_id"],
        is_causal=bool(given.get("is_causal")),
        markov_rank=rank,
        confidence_inputs=inputs,
    )
    if head.block <= head.first_slot or head.mask_token not in range(spec.vocab_size):
        raise ConfigError("config.json has a bad block_size or mask_token_id; repair it")
    return spec.replace(
        head=head,
        embedding_scale=float(given.get("input_embedding_scale", spec.embedding_scale)),
        logit_scale=float(given.get("output_multiplier", 1)),
        logit_cap=given.get("final_logit_softcapping"),
    )


def spread_taps(target_layers: int, count: int) -> list[int]:
    """Evenly, from the second layer's output to that of the third from last."""
    if count == 1:
        return [target_layers // 2 + 1]
    return [1 + round(1 + nth * (target_layers - 4) / (count - 1)) for nth in range(count)]


def _refuse_variants(given: dict[str, Any], spec: ModelSpec) -> None:
    looks_ahead = given.get("sliding_window_non_causal") or given.get("is_causal") is False
    variants = {
        "DFlash2": is_named(given, "dflash2"),
        "a Markov head other than vanilla": given.get("markov_head_type", "vanilla") != "vanilla",
        "a sliding window that is not causal": spec.window and looks_ahead,
    }
    for name in filter(variants.get, variants):
        raise ConfigError(f"{name} is not implemented")
