"""Finds each of a model's tensors in a checkpoint, which may have renamed, fused or stacked it."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping

from nebulajax.models.conversions import Conversion
from nebulajax.models.parts import Shapes
from nebulajax.models.quantization.quantized import Scheme
from nebulajax.models.spec import HEAD, ModelSpec

Headers = Mapping[str, tuple[tuple[int, ...], str | Scheme]]  # Each tensor's shape and type.

# A model that also sees keeps its text part elsewhere, and an embedding model has no prefix.
PREFIXES = ("model.", "model.language_model.", "language_model.model.", "model.text_model.", "")
_FUSIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),
    "conv1d": ("conv_q", "conv_k", "conv_v"),
}
_FUSED_INTO = {part: fused for fused, parts in _FUSIONS.items() for part in parts}
_EXPERT = re.compile(r"(model\.layers\.(\d+)\.mlp\.experts)\.(\d+)\.(\w+)\.(weight|bias)")


@dataclasses.dataclass(frozen=True)
class View:
    """One of our tensors, as part of a stored one."""

    name: str
    shape: tuple[int, ...]  # Of the stored matrix, or of one in a stack, with its outputs first.
    rows: tuple[int, int, int] | None = None  # As a slice.
    index: int | None = None  # In a stack of `count`.
    count: int = 0
    is_transposed: bool = False  # Unless it is quantized.
    conversion: Conversion | None = None  # Of those rows.

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def row_slice(self) -> slice:
        return slice(*self.rows) if self.rows else slice(None)

    def part(self, name: str) -> str:
        """One of the tensors that hold it, if it is quantized."""
        return self.module + "." * (not name.startswith("_")) + name

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.count, *shape) if self.count else shape


def other_names(stored: Collection[str]) -> dict[str, str]:
    """Some writers name a whole matrix's scale as others name those of its blocks."""
    others = {e: e.removesuffix("_inv") for e in stored if e.endswith(".weight_scale_inv")}
    return {name: other for name, other in others.items() if other not in stored}


def find_views(
    spec: ModelSpec, stored: Collection[str], *, is_transposed: bool = False
) -> dict[str, View]:
    """For those that are stored otherwise than under their own names.

    `is_transposed` is of the stacks of experts.
    """
    # A quantized matrix is several tensors, named after its module.
    modules = {name.rpartition(".")[0] for name in stored}

    def is_stored(view: View) -> bool:
        is_in_parts = view.name != view.module and view.module in modules
        return is_in_parts or view.name in stored or view.part("_blocks") in stored

    prefixes = spec.head.prefixes if spec.head else PREFIXES
    prefix = next((each for each in prefixes if f"{each}norm.weight" in stored), prefixes[0])

    def renamed(view: View) -> Iterator[View]:
        names = [view.name.replace(*pair) for pair in spec.renames if pair[0] in view.name]
        for name in [*names[:1], view.name]:
            yield dataclasses.replace(view, name=re.sub(r"^model\.", prefix, name))
        if view.name == HEAD:
            yield dataclasses.replace(view, name=f"language_model.{HEAD}")

    views = {}
    shapes = spec.tensor_shapes()
    for name, shape in shapes.items():
        forms = _forms(spec, shapes, name, is_transposed=is_transposed)
        candidates = [each for view in forms for each in renamed(view)]
        view = next((each for each in candidates if is_stored(each)), candidates[0])
        if view != View(name, shape):
            views[name] = view
    return views


def has_transposed_stacks(spec: ModelSpec, stored: Headers) -> bool:
    """Qwen3-VL's experts were published so, and transformers saves them either way."""
    experts = next((layer.experts for layer in spec.layers if layer.experts), None)
    if not experts:
        return False
    hidden = spec.hidden_size
    plain = {"gate_up_proj": (2 * experts.size, hidden), "down_proj": (hidden, experts.size)}
    stacks = [(name, shape[1:]) for name, (shape, _) in stored.items() if len(shape) == 3]
    return any(
        shape != wanted and shape[::-1] == wanted
        for name, shape in stacks
        if (wanted := plain.get(name.rpartition(".experts.")[2]))
    )


def _forms(spec: ModelSpec, shapes: Shapes, name: str, *, is_transposed: bool) -> Iterator[View]:
    yield (view := View(name, shapes[name]))
    *module, part, leaf = name.split(".")
    if fused := _FUSED_INTO.get(part):
        siblings = [".".join([*module, each, leaf]) for each in _FUSIONS[fused]]
        sizes = [shapes.get(each, (0,))[0] for each in siblings]
        first = sum(sizes[: siblings.index(name)])
        whole = (sum(sizes), *view.shape[1:])
        rows = (first, first + view.shape[0], 1)
        yield (view := View(".".join([*module, fused, leaf]), whole, rows))
    if (found := _EXPERT.fullmatch(name)) and (experts := spec.layers[int(found[2])].experts):
        if experts.is_interleaved and fused:
            view = dataclasses.replace(view, rows=(int(part == "up_proj"), view.shape[0], 2))
        stack = f"{found[1]}.{fused or part}" + "_bias" * (leaf == "bias")
        yield View(
            stack,
            view.shape,
            view.rows,
            int(found[3]),
            experts.count,
            is_transposed or experts.is_interleaved,
        )
