"""What a layer is made of. Each part names its tensors, and says how it divides among devices."""

import dataclasses
import math

from nebulajax.models.rope import Rope

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Activation:
    """`gate * sigmoid(linear * gate + cubic * gate**3) * (up + shift)`, once both are limited."""

    linear: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float = math.inf  # On the gate from above, and on the other from both sides.


SILU = Activation()
GELU = Activation(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """It keeps a key and a value for each token, or for each in its window."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    scale: float | None = None  # Of the scores, if it is not one over the root of `head_dim`.
    window: int | None = None  # The tokens that a query sees, its own included.
    cap: float | None = None  # Scores become `cap * tanh(score / cap)`.
    biased: str = ""  # Which of q, k, v and o have biases.
    normed: str = ""  # Which of q, k and v are normalized in each head. That of v has no weight.
    has_sinks: bool = False  # A score for each head, which joins only the softmax's sum.
    is_gated: bool = False  # Each query comes with a gate for its head's output.
    values_from_keys: bool = False
    looks_ahead: bool = False  # A token may see later ones too, as in an encoder or an image.
    shares: int | None = None  # The earlier layer whose KV it reads, having none of its own.

    DIVIDED = ("kv_heads", "heads")

    @property
    def projections(self) -> dict[str, int]:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        sizes = {"q_proj": queries * (1 + self.is_gated), "k_proj": keys, "v_proj": keys}
        return dict([*sizes.items()][: 1 if self.shares is not None else 3 - self.values_from_keys])

    @property
    def token_elements(self) -> int:
        return 2 * self.kv_heads * self.head_dim * (self.shares is None)

    def shapes(self, hidden: int) -> Shapes:
        matrices = {name: (size, hidden) for name, size in self.projections.items()}
        matrices["o_proj"] = (hidden, self.heads * self.head_dim)
        shapes: Shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
        for name, shape in matrices.items():
            if name[0] in self.biased:
                shapes[f"{name}.bias"] = shape[:1]
            if name[0] in self.normed.strip("v"):
                shapes[f"{name[0]}_norm.weight"] = (self.head_dim,)
        return within("self_attn", shapes | ({"sinks": (self.heads,)} if self.has_sinks else {}))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """A gated delta net. It keeps a matrix for each head, however long the sequence."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    DIVIDED = ("key_heads", "value_heads")

    @property
    def convolved(self) -> dict[str, int]:
        keys = self.key_heads * self.key_dim
        return {"q": keys, "k": keys, "v": self.value_heads * self.value_dim}

    @property
    def projections(self) -> dict[str, int]:
        """The last two are each head's rate of learning, and its rate of forgetting."""
        sizes = self.convolved | {"z": self.convolved["v"]} | dict.fromkeys("ba", self.value_heads)
        return {f"in_proj_{name}": size for name, size in sizes.items()}

    def state_shapes(self, lag: int) -> list[tuple[int, ...]]:
        """Of one request's `kv.recurrent.Recurrent`, which can roll back by `lag` tokens."""
        entry = sum(self.convolved.values()) + 2 * self.value_heads
        matrices = (self.value_heads, self.key_dim, self.value_dim)
        return [matrices, (lag + self.conv_width - 1, entry), ()]

    def shapes(self, hidden: int) -> Shapes:
        shapes: Shapes = {f"{n}.weight": (size, hidden) for n, size in self.projections.items()}
        for name, size in self.convolved.items():
            shapes[f"conv_{name}.weight"] = (size, 1, self.conv_width)
        shapes |= dict.fromkeys(("A_log", "dt_bias"), (self.value_heads,))
        shapes["norm.weight"] = (self.value_dim,)
        return within("linear_attn", shapes | {"out_proj.weight": (hidden, self.convolved["v"])})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mlp:
    size: int
    activation: Activation = SILU
    has_biases: bool = False

    DIVIDED = ("size",)

    def shapes(self, hidden: int) -> Shapes:
        raised = (self.size, hidden)
        lowered = (hidden, self.size)
        matrices = {"gate_proj": raised, "up_proj": raised, "down_proj": lowered}
        shapes: Shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
        return shapes | {f"{n}.bias": own[:1] for n, own in matrices.items() if self.has_biases}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(Mlp):
    """Each token takes the MLPs that a router scores highest, weighted by the scores' softmax."""

    count: int
    chosen: int
    renormalizes: bool = True  # The softmax is over the chosen ones alone.
    gates_mlp: bool = False  # The layer's ordinary MLP is weighted by a sigmoid.
    has_own_norms: bool = False  # As in Gemma 4, where the router has scales too.
    is_interleaved: bool = False  # A checkpoint's are transposed, with gates and the rest in turn.

    def shapes(self, hidden: int) -> Shapes:
        shapes: Shapes = {"mlp.router.weight": (self.count, hidden)}
        if self.has_biases:
            shapes["mlp.router.bias"] = (self.count,)
        if self.gates_mlp:
            shapes["mlp.router.mlp_gate.weight"] = (1, hidden)
        if self.has_own_norms:
            shapes |= {"mlp.router.scale": (hidden,), "mlp.router.per_expert_scale": (self.count,)}
            norms = ["post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
            shapes |= {f"{n}.weight": (hidden,) for n in [*norms, "pre_feedforward_layernorm_2"]}
        for index in range(self.count):
            shapes |= within(f"mlp.experts.{index}", super().shapes(hidden))
        return shapes


def within(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}
