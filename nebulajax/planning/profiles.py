"""Where a profile comes from: a file, the paper, or else a card's roofline."""

import os
from pathlib import Path

import msgspec

from nebulajax.config import NAMED_CONFIGS, Config, decode_text
from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import CARDS, Card
from nebulajax.hardware.roofline import likely_ns
from nebulajax.hardware.tuning import tuning_for
from nebulajax.kernels.cpu.library import Dots, instruction_sets
from nebulajax.planning.models import Model, open_models
from nebulajax.protocol.messages import Role
from nebulajax.sched.cost.profile import ModelProfile, Point, Profile

FILE_VERSION = 1
_ROOFLINE_TOKENS = sorted({base * 2**power for base in (4, 5, 6, 7) for power in range(9)} | {1})


def read_profile(source: str | os.PathLike[str]) -> Profile:
    """`paper`, `h100`, or a file that `nebulajax profile` wrote."""
    if source == "h100":
        return _calculated("h100")
    path = Path(__file__).with_name("paper.json") if source == "paper" else Path(source)
    try:
        text = decode_text(path.expanduser().read_bytes())
        version = msgspec.json.decode(text, type=dict).get("version")
        if version != FILE_VERSION:
            raise ValueError(f"`$.version` is {version!r}, and this nebulajax reads {FILE_VERSION}")
        return msgspec.json.decode(text, type=Profile)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot use profile {source}: {error}. Run `nebulajax profile`, or use paper."
        ) from None


def _calculated(name: str) -> Profile:
    """Of the card and the named config that have this name."""
    config = Config(**NAMED_CONFIGS[name], load_format="dummy")
    card = CARDS[name]
    names = {Role.DRAFT: str(config.draft_model), Role.TARGET: config.model}
    models = {
        role: msgspec.structs.replace(profile_of(config, role, model, card), model=names[role])
        for role, model in open_models(config).items()
    }
    return Profile(
        version=FILE_VERSION,
        device=card.name,
        memory_bytes=int(config.gpu_memory_utilization * card.memory_bytes),
        target=models[Role.TARGET],
        draft=models[Role.DRAFT],
        notes=("Calculated from the card's roofline. Nothing was measured, and a card is slower.",),
    )


def write_profile(profile: Profile, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")


def profile_of(config: Config, role: Role, model: Model, card: Card) -> ModelProfile:
    """The config's profile, or else a roofline: a pass reads the weights and multiplies by them."""
    if config.profile and card.platform == config.platform:
        return read_profile(config.profile).of(role)
    devices = config.target_devices if role is Role.TARGET and card.platform != "cpu" else 1
    read, parameters = model.weights.pass_cost(_ROOFLINE_TOKENS)
    flops = 2 * parameters / devices
    flops /= _gain_from_dots(model) if card.platform == "cpu" and config.kernels == "auto" else 1
    block = model.weights.spec.block

    def curve(width: int) -> tuple[Point, ...]:
        return tuple(
            Point(tokens=tokens, ms=likely_ns(card, nbytes / devices, tokens * width * flops) / 1e6)
            for tokens, nbytes in zip(_ROOFLINE_TOKENS, read, strict=True)
        )

    return ModelProfile(
        model="",
        decode=curve(block or 1),
        prefill=curve(1),
        drafts_in_one_pass=block > 0,
        most_depth=model.depth if block else None,
        context_token_ns=model.token_bytes / devices / card.memory_bytes_per_ns,
        weight_bytes=model.weight_bytes,
        kv_token_bytes=model.token_bytes,
        restore_gb_per_s=card.link_bytes_per_ns,
        write_back_gb_per_s=card.link_bytes_per_ns,
        copy_latency_ms=tuning_for(card.platform).link_latency_ns / 1e6,
    )


def _gain_from_dots(model: Model) -> float:
    """Roughly how many times quicker than in float32 the CPU's kernels multiply it."""
    if model.is_exact or not instruction_sets():
        return 1
    dots = instruction_sets()[0].dots
    schemes = model.weights.schemes.values()
    if schemes:
        return 1 if any(each.is_float for each in schemes) else 4 if dots & Dots.BYTES else 2.5
    if model.weights.dtype == "bfloat16" and dots & Dots.PAIRS:
        return 8 if dots & Dots.TILES else 1.5
    return 1
