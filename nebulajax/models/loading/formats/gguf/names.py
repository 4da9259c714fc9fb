"""Finds each of a model's tensors in a GGUF file, which has renamed it and may have fused it."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping

from nebulajax.models.conversions import Conversion
from nebulajax.models.gguf_family import GgufFamily, Names
from nebulajax.models.loading.naming import View
from nebulajax.models.parts import Shapes
from nebulajax.models.spec import LayerSpec, ModelSpec

_COMMON_NAMES: Names = (
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    *[(f"attn_{part}", f"self_attn.{part}_proj") for part in "qkv"],
    ("attn_qkv", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    *[(f"attn_{part}_norm", f"self_attn.{part}_norm") for part in "qk"],
    ("attn_output", "self_attn.o_proj"),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    *[(f"ffn_{part}", f"mlp.{part}_proj") for part in ("gate", "up", "down")],
    *[(f"ffn_{part}_shexp", f"mlp.{part}_proj") for part in ("gate", "up", "down")],
    ("ffn_gate_inp", "mlp.router"),
    *[(f"ffn_{part}_exps", f"mlp.experts.{part}_proj") for part in ("gate", "up", "down")],
    ("ffn_gate_up_exps", "mlp.experts.gate_proj", "mlp.experts.up_proj"),
)
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.(\d+)")


def find_views(
    spec: ModelSpec, family: GgufFamily, stored: Shapes, first_block: int = 0
) -> dict[str, View]:
    """For every tensor. An MTP head is in the block after its target's last, `first_block`."""
    names = (*family.names, *_COMMON_NAMES)
    shapes = {_EXPERT_NUMBER.sub("", name): shape for name, shape in spec.tensor_shapes().items()}

    @functools.cache  # A layer's experts differ only in their index.
    def view_of(name: str) -> View:
        if found := _IN_A_LAYER.fullmatch(name):
            number = int(found[1])
            block = _Block(f"blk.{first_block + number}.", f"model.layers.{number}.", names)
            return _in_layer(block, found[2], spec.layers[number], family, shapes, stored)
        if spec.head:
            return _choose(
                _Block(f"blk.{first_block}.", "", family.head_names), name, shapes, stored
            )
        return _choose(_Block("", "", names), name, shapes, stored)

    views = {}
    for name in spec.tensor_shapes():
        view = view_of(_EXPERT_NUMBER.sub("", name))
        expert = _EXPERT_NUMBER.search(name)
        views[name] = dataclasses.replace(view, index=int(expert[1])) if expert else view
    return views


@dataclasses.dataclass(frozen=True)
class _Block:
    """The tensors whose names begin alike, in the file and here."""

    stored_prefix: str
    our_prefix: str
    names: Names

    def candidates(self, name: str, shapes: Shapes) -> Iterator[View]:
        """Each place where one of its tensors may be stored."""
        module, dot, leaf = name.rpartition(".")
        for stored_name, *parts in self.names:
            if name not in parts and module not in parts:
                continue
            suffix = "" if name in parts else dot + leaf
            full_names = [self.our_prefix + part + suffix for part in parts]
            sizes = [shapes.get(full_name, (0,))[0] for full_name in full_names]
            place = full_names.index(self.our_prefix + name)
            first = sum(sizes[:place])
            shape = (sum(sizes), *shapes[self.our_prefix + name][1:])
            rows = (first, first + sizes[place], 1)
            yield View(self.stored_prefix + stored_name + suffix, shape, rows)


def _in_layer(
    block: _Block, name: str, layer: LayerSpec, family: GgufFamily, shapes: Shapes, stored: Shapes
) -> View:
    count = layer.experts.count if layer.experts and name.startswith("mlp.experts.") else 0
    view = _choose(block, name, shapes, stored, count)
    conversion = family.conversion(layer, name)
    squeezed = tuple(size for size in view.shape if size != 1)
    if squeezed and squeezed != view.shape and stored.get(view.name) == squeezed:
        wanted = shapes[block.our_prefix + name]
        conversion = dataclasses.replace(conversion or Conversion(), shape=wanted)
        view = dataclasses.replace(view, shape=squeezed, rows=view.rows if wanted[0] > 1 else None)
    return dataclasses.replace(view, conversion=conversion)


def _choose(
    block: _Block, name: str, shapes: Shapes, stored: Mapping[str, tuple[int, ...]], count: int = 0
) -> View:
    """The first that fits. If none does, it is the one that best explains what is wrong."""
    views = [dataclasses.replace(view, count=count) for view in block.candidates(name, shapes)]
    present = [view for view in views if view.name in stored]
    fitting = [view for view in present if stored[view.name] == view.stored_shape(view.shape)]
    unknown = View(block.our_prefix + name, shapes[block.our_prefix + name])
    return [*fitting, *present, *views, unknown][0]
