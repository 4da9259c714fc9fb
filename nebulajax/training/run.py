"""A whole run: answer, train, and measure. Each stage goes on from what the folder has."""

import dataclasses
import logging
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from nebulajax.batch.prompt_file import PromptFile
from nebulajax.config import OVERRIDES, Config
from nebulajax.engine.llm import InternalLLM
from nebulajax.engine.settling import settle_config
from nebulajax.errors import ConfigError, EngineError
from nebulajax.hardware.discovery import Machine
from nebulajax.hardware.processes import python_command, worker_environment
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.params import SamplingParams
from nebulajax.planning.models import Model, open_models
from nebulajax.protocol.messages import Role
from nebulajax.training import answers, export, report
from nebulajax.training import folder as files
from nebulajax.training.measure import measure, speed, tokens_a_round
from nebulajax.training.prompts import Split, split_prompts

_log = logging.getLogger(__name__)

_USUAL_DEPTH = 3
_HEAD_LAYERS = 2
_ENOUGH_ANSWERS = 1024
_MOST_SAMPLES = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """`nebulajax distill`'s flags."""

    output: Path
    export: Path | None
    answers: Path | None
    start: str | None
    layers: int | None
    samples: int | None
    max_prompt_tokens: int
    max_tokens: int
    temperature: float
    chat_template_kwargs: Mapping[str, Any] | None
    epochs: float
    batch_tokens: int | None
    learning_rate: float | None
    checkpoint_every_s: float
    seed: int
    head: str | None = None


def distill(
    config: Config, machine: Machine, prompts: PromptFile, options: Options
) -> dict[str, Any]:
    """Returns the report. All that can be refused is refused before anything is written."""
    run, split = _settle(config, prompts, options)
    folder = options.output
    with files.claim(folder, run) as lock:
        engines = _Engines(config, split, run)
        summary = files.read_report(folder)
        if not (folder / export.WEIGHTS).exists():
            _answer(folder, run.asking, split, engines, options.answers)
            _train(folder, config, machine, lock, options.checkpoint_every_s)
        if summary.get("engine") != engines.options:
            summary = _compare(folder, run.training, engines)
            report.draw(folder, summary)
            files.write_json(folder / files.REPORT, summary)
        if options.export:
            export.export(folder, options.export)
        return summary


def _check_head(config: Config, options: Options) -> Role:
    if options.start or config.target_devices > 1:
        raise ConfigError("A head starts afresh, on one device; drop --start and target_devices.")
    if config.depth != "auto" and config.depth > files.HEAD_BLOCK:
        raise ConfigError(f"The head will propose up to {files.HEAD_BLOCK} tokens; lower depth.")
    return Role.TARGET


def _check_start(config: Config, models: Mapping[Role, Model], options: Options) -> Role:
    """Returns the model to start from."""
    role = Role(options.start or (Role.DRAFT if Role.DRAFT in models else Role.TARGET))
    if role not in models or (role is Role.TARGET and not options.layers):
        raise ConfigError(
            "Name a --draft_model to start from, or --layers to cut one from the target."
        )
    if Role.DRAFT not in models and config.target_devices > 1:
        raise ConfigError("With target_devices, name a --draft_model, on whose device to measure.")
    if (stored := models[role].checkpoint.weights).schemes or stored.format == "gguf":
        raise ConfigError(
            f"Training cannot start from quantized or GGUF weights, as the {role}'s are; name a "
            "--draft_model with 16-bit safetensors."
        )
    is_plain = all(
        each.attention and not (each.experts or each.norms_outputs) for each in stored.spec.layers
    )
    if stored.views or stored.spec.head or stored.spec.taps or not is_plain:
        raise ConfigError(
            f"Training cannot start from a model of the {role}'s family; name a --draft_model that "
            "is a dense Llama, Qwen2, Qwen3, Mistral, SmolLM3 or Granite 3, or train a --head."
        )
    if (options.layers or 0) >= (most := len(stored.spec.layers)):
        raise ConfigError(f"The {role} has {most} layers; --layers must be fewer.")
    return role


def _settle(config: Config, prompts: PromptFile, options: Options) -> tuple[files.Run, Split]:
    if config.load_format == "dummy" or config.ray_address:
        raise ConfigError(
            "Distilling takes real weights on one machine; drop load_format and ray_address."
        )
    if name := next((each for each in OVERRIDES if getattr(config, each)), None):
        raise ConfigError(f"Distilling reads the model's own files; put {name} in a copy of them.")
    models = open_models(config)
    if any(model.weights.translation for model in models.values()):
        raise ConfigError(
            f"{config.model} and {config.draft_model} have different tokenizers, so one cannot "
            "learn the other's logits; train a draft of the target's family, or a head."
        )
    role = _check_head(config, options) if options.head else _check_start(config, models, options)
    if options.export:
        files.require_empty(options.export)
        if os.path.ismount(options.export):  # It could not be made to appear whole.
            raise ConfigError("--export is a mount point; name a new folder inside it.")
        if options.output.resolve().is_relative_to(options.export.resolve()):
            raise ConfigError("--export needs a folder of its own, which does not hold --output.")
    positions = min(each.weights.spec.max_positions for each in models.values())
    room = min(config.max_model_len or positions, positions) - options.max_tokens
    room -= 2 * files.HEAD_BLOCK * bool(options.head)
    if room < 1:
        raise ConfigError(
            f"--max_tokens leaves no room for a prompt in {room + options.max_tokens} tokens."
        )
    template = options.chat_template_kwargs
    longest = min(options.max_prompt_tokens, room)
    split = split_prompts(prompts, models[Role.TARGET].checkpoint, template, longest, options.seed)
    start = config.pinned_model if role is Role.TARGET else str(config.draft_model)
    asking = files.Asking(
        model=_lasting(config.pinned_model),
        prompts=split.digest,
        samples=options.samples or min(-(-_ENOUGH_ANSWERS // len(split.training)), _MOST_SAMPLES),
        max_tokens=options.max_tokens,
        temperature=options.temperature,
        seed=options.seed,
        weights=models[Role.TARGET].checkpoint.weights.files_digest,
    )
    if options.answers:
        files.require_alike(options.answers, files.read_run(options.answers).asking, asking)
    training = files.Training(
        start=_lasting(start),
        head=options.head,
        layers=options.layers or (_HEAD_LAYERS if options.head else None),
        epochs=options.epochs,
        batch_tokens=options.batch_tokens or (512 if config.platform == "cpu" else 2048),
        learning_rate=options.learning_rate,
        weights=models[role].checkpoint.weights.files_digest,
    )
    version = files.VERSION_WITH_HEAD if options.head else files.FILE_VERSION
    return files.Run(version=version, asking=asking, training=training), split


def _lasting(model: str) -> str:
    """A name that means the same from any working folder."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.exists() else model


class _Engines:
    """The user's deployment, with just the context that the run needs."""

    def __init__(self, config: Config, split: Split, run: files.Run) -> None:
        self.config = config
        self.held_out = split.held_out
        asking = run.asking
        block = files.HEAD_BLOCK if run.training.head else 0
        self.depth = (config.depth != "auto" and config.depth) or block or _USUAL_DEPTH
        self.params = SamplingParams(
            max_tokens=asking.max_tokens, temperature=asking.temperature, seed=asking.seed
        )
        longest = max(map(len, split.training + split.held_out)) + asking.max_tokens + 2 * block
        changed = {
            field.name: getattr(config, field.name)
            for field in msgspec.structs.fields(config)
            if getattr(config, field.name) != field.default
        }
        options = {"max_model_len": longest} | changed | {"lookup": False}
        self.options: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(options))

    def plain(self) -> InternalLLM:
        options: dict[str, Any] = {
            name: each for name, each in self.options.items() if "draft" not in name
        }
        if devices := self.config.worker_devices:
            options["worker_devices"] = devices[-self.config.target_workers :]
        options |= {"mode": "pooled", "depth": 0}
        return InternalLLM.from_config(*settle_config(None, options))

    def drafting_with(self, draft: str | Path) -> InternalLLM:
        changes: dict[str, Any] = {"draft_model": draft, "depth": self.depth, "profile": None}
        if not self.config.draft_model:  # Then no device was set aside for one.
            changes |= {"mode": "colocated", "draft_workers": None}
        return InternalLLM.from_config(*settle_config(None, self.options | changes))


def _answer(
    folder: Path, asking: files.Asking, split: Split, engines: _Engines, borrowed: Path | None
) -> None:
    path = folder / files.ANSWERS
    if borrowed and not path.exists() and (borrowed / files.ANSWERS).exists():
        shutil.copyfile(borrowed / files.ANSWERS, path)
    missing = answers.missing_answers(path, len(split.training) * asking.samples)
    if missing:
        _log.info("The target answers %d prompts %d times.", len(split.training), asking.samples)
        with engines.plain() as llm:
            answers.add_answers(llm, path, split.training, missing, asking)


def _train(folder: Path, config: Config, machine: Machine, lock: int, every_s: float) -> None:
    allowed = config.worker_devices or range(len(machine.devices))
    devices = [each for each in allowed if each != "cpu" and config.platform != "cpu"]
    best = sorted(devices, key=lambda index: -machine.devices[index].free_bytes)[:1]
    environment = worker_environment(
        config.platform, machine.ids_of(best) or ["cpu"], share=config.gpu_memory_utilization
    )
    command = python_command("nebulajax.training.train", os.getpid(), folder, every_s)
    # It shares the lock, and has a session of its own so that Ctrl-C is this process's to act on.
    done = subprocess.run(
        command, env=environment, stdout=subprocess.DEVNULL, pass_fds=[lock], start_new_session=True
    )
    if done.returncode:
        raise EngineError(
            f"Training ended with status {done.returncode}; see above. The same command goes on "
            "from the last checkpoint. If memory ran out, name a new --output with a lower "
            f"--batch_tokens and --answers={folder}; or with a lower --max_prompt_tokens, which "
            "needs new answers."
        )


def _compare(folder: Path, training: files.Training, engines: _Engines) -> dict[str, Any]:
    drafts: dict[str, str | Path] = {"before": training.start, "after": folder}
    stock = engines.config.draft_model
    fitted = []
    more = {}
    if training.head:
        drafts = ({"stock": stock} if stock else {}) | {"after": folder}
        fitted = msgspec.json.decode((folder / files.FIT).read_bytes(), type=list[files.Fitted])
    elif training.layers:
        start = open_checkpoint(training.start)
        export.write_model(folder / files.START, start, *export.cut(start, training.layers))
        drafts = ({"stock": stock} if stock else {}) | drafts | {"before": folder / files.START}
    measured = {}
    kv_token_bytes = {}
    for name, draft in drafts.items():
        _log.info("Measuring %s on %d held-out prompts.", draft, len(engines.held_out))
        with engines.drafting_with(draft) as llm:
            measured[name] = measure(llm, engines.held_out, engines.params, engines.depth)
            kv_token_bytes[name] = llm.engine.plan.workers[0].token_bytes[Role.DRAFT]
            if fitted and name == "after":
                more["tokens_a_round_on_training_answers"] = tokens_a_round(
                    llm, fitted, engines.depth
                )
    shutil.rmtree(folder / files.START, ignore_errors=True)
    with engines.plain() as llm:
        plain = speed(llm, engines.held_out, engines.params)
    summary = report.summarize(measured, kv_token_bytes, plain, is_cut=bool(training.layers))
    return summary | more | {"depth": engines.depth, "engine": engines.options}
