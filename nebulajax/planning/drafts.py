"""The drafts that a target could have, and how much each is expected to speed one request up.

They are found by what the target is: its architecture, its sizes and its vocabulary. An expectation
only ranks them. Once one serves, `sched/speculation/depth.py` goes by what it observes.
"""

import dataclasses
from typing import NamedTuple

from nebulajax.config import STEPWISE_DEPTH, Config
from nebulajax.hardware.cards import Card
from nebulajax.models.drafters import mtp
from nebulajax.models.loading.own_copy import rounded_copy
from nebulajax.models.spec import EMBEDDING, HEAD, ModelSpec
from nebulajax.planning.models import Model
from nebulajax.planning.profiles import profile_of
from nebulajax.protocol.messages import Job, Role, Workload
from nebulajax.sched.cost.pace import tokens_per_round

_LEAST_GAIN = 1.15  # Less would not repay a draft's memory and its start.

_LAYER_NS = 30_000  # What a layer costs besides its matmuls, on a CPU or on a card.
_CARD_INT4_SLOWDOWN = 1.5  # Its matmuls there are bound by unpacking.


class _Kind(NamedTuple):
    description: str
    acceptance: float  # Of a proposal, in chats.


_MTP = _Kind("its own MTP head", 0.8)
_HEAD = _Kind("a head that was trained for this architecture", 0.72)
_SIBLING = _Kind("a small model of its family", 0.7)
_GENERAL = _Kind("a general draft", 0.57)
_COPY = _Kind("its own weights, rounded to 4 bits", 0.88)


class _Published(NamedTuple):
    name: str
    parameters: float  # That a pass reads.
    layers: int
    block: int = 0  # The proposals that it makes in one pass, if it does.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Candidate:
    name: str  # As `draft_model`.
    description: str
    quantization: str
    nbytes: float
    download_bytes: float  # 0 if it is in the target's own files.
    gain: float


_SMOL = _Published("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, 30)

# By the start of `model_type`, and the size of the vocabulary, which may be padded.
_SIBLINGS = {
    ("llama", (49_152,)): _SMOL,
    ("llama", (128_256,)): _Published("meta-llama/Llama-3.2-1B-Instruct", 1236e6, 16),
    ("qwen2", (151_936, 152_064)): _Published("Qwen/Qwen2.5-0.5B-Instruct", 494e6, 24),
    ("qwen3", (151_936,)): _Published("Qwen/Qwen3-0.6B", 596e6, 28),
    ("qwen3_5", (248_320,)): _Published("Qwen/Qwen3.5-0.8B", 752e6, 24),
    ("gemma3", (262_144, 262_208)): _Published("google/gemma-3-1b-it", 1000e6, 26),
}
# By `model_type`, layers, hidden size and vocabulary.
_HEADS = {
    ("qwen3", 36, 4096, 151_936): _Published("deepseek-ai/dspark_qwen3_8b_block7", 1670e6, 5, 7),
}


def sibling_of(target: Model) -> str | None:
    """A smaller model that is likely to have the target's tokenizer."""
    sibling = _sibling(target)
    return sibling.name if sibling else None


def candidates(config: Config, target: Model, card: Card) -> list[Candidate]:
    """The drafts that are expected to pay, the best first. `config` has the target alone."""
    profile = profile_of(config, Role.TARGET, target, card)
    spec = target.weights.spec

    def verify_ns(tokens: int) -> float:
        return profile.job_ns(Workload(Job.VERIFY, tokens, 1, 0)) + len(spec.layers) * _LAYER_NS

    def gain(kind: _Kind, read_bytes: float, layers: int, block: int = 0) -> float:
        pass_ns = read_bytes / card.memory_bytes_per_ns + layers * _LAYER_NS
        rates = [
            tokens_per_round(kind.acceptance, depth)
            / (verify_ns(depth + 1) + pass_ns * (1 if block else depth))
            for depth in range(1, (block or STEPWISE_DEPTH) + 1)
        ]
        return max(rates) * verify_ns(1)

    is_cpu = card.platform == "cpu"
    bytes_per_parameter = 1 if is_cpu else 2  # A CPU rounds its draft to int8.
    found = []
    for kind, draft in _published_drafts(config, target):
        nbytes = draft.parameters * bytes_per_parameter
        candidate = Candidate(
            name=draft.name,
            description=kind.description,
            quantization="int8" if is_cpu else "none",
            nbytes=nbytes,
            download_bytes=0 if kind is _MTP else 2 * draft.parameters,
            gain=gain(kind, nbytes, draft.layers, draft.block),
        )
        found.append(candidate)

    # Naming a model as its own draft gives its MTP head if it has one, and never a copy.
    if not mtp.recognizes(target.checkpoint.config):
        copy = rounded_copy(target.checkpoint.weights, "int4", shares_embedding=True)
        (read_bytes,), _ = copy.pass_cost([1])
        slowdown = 1 if is_cpu else _CARD_INT4_SLOWDOWN
        candidate = Candidate(
            name=config.model,
            description=_COPY.description,
            quantization="int4",
            nbytes=copy.nbytes,
            download_bytes=0,
            gain=gain(_COPY, read_bytes * slowdown, len(spec.layers)),
        )
        found.append(candidate)
    worthwhile = [candidate for candidate in found if candidate.gain >= _LEAST_GAIN]
    return sorted(worthwhile, key=lambda candidate: -candidate.gain)


def _published_drafts(config: Config, target: Model) -> list[tuple[_Kind, _Published]]:
    spec = target.weights.spec
    drafts = []
    if mtp.recognizes(target.checkpoint.config):
        drafts.append((_MTP, _Published(config.model, _mtp_parameters(spec), layers=1)))
    architecture = (_model_type(target), len(spec.layers), spec.hidden_size, spec.vocab_size)
    if head := _HEADS.get(architecture):
        drafts.append((_HEAD, head))
    sibling = _sibling(target)
    if sibling:
        drafts.append((_SIBLING, sibling))
    if sibling != _SMOL:
        drafts.append((_GENERAL, _SMOL))
    return drafts


def _sibling(target: Model) -> _Published | None:
    spec = target.weights.spec
    for (family, vocab_sizes), sibling in _SIBLINGS.items():
        is_related = _model_type(target).startswith(family) and spec.vocab_size in vocab_sizes
        if is_related and 2 * sibling.parameters < spec.parameters:
            return sibling
    return None


def _model_type(target: Model) -> str:
    return str(target.checkpoint.config.get("model_type"))


def _mtp_parameters(spec: ModelSpec) -> float:
    """The parameters that an MTP head reads in a pass: one layer, and the output's matrix."""
    table = spec.vocab_size * spec.hidden_size
    tables = table * len({EMBEDDING, HEAD} & spec.tensor_shapes().keys())
    return (spec.parameters - tables) / len(spec.layers) + table
