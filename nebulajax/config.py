"""The engine's options, the named configs and config files.

`LLM`'s keywords, the command-line flags and a file's keys are all the fields of `Config`.
"""

import dataclasses
import difflib
import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from nebulajax.errors import ConfigError

FILE_VERSION = 1
MAX_DEPTH = 15
OWN_HEAD = "mtp"  # As `draft_model`, the head in the target's own checkpoint.
STEPWISE_DEPTH = 8  # The most that `auto` takes where each proposal costs a pass.
LOOKUP_DEPTH = (
    17  # And where it costs none. With the last token, that fills three of a CPU's tiles.
)

_Name = Annotated[str, Meta(min_length=1)]
_Object = dict[str, Any]
_Batch = Annotated[int, Meta(ge=1, le=1024)]
_Tokens = Annotated[int, Meta(ge=16, le=2**30)]
_Seconds = Annotated[float, Meta(ge=1, le=1e7)]
_Milliseconds = Annotated[float, Meta(ge=0, le=3_600_000)]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """None stands for a default that depends on the platform, the models or the memory."""

    model: Annotated[_Name, _help("the target model: a Hugging Face id, a folder or a GGUF file")]
    draft_model: Annotated[_Name | None, _help("a small model or a head, to propose tokens")] = None
    revision: Annotated[_Name | None, _help("the target's branch, tag or commit on the hub")] = None
    generation_config: Annotated[
        Literal["auto", "none"], _help("whether the model's sampling defaults hold: auto or none")
    ] = "auto"
    override_generation_config: Annotated[
        _Object | None, _help("sampling defaults in place of the model's, as a JSON object")
    ] = None
    hf_overrides: Annotated[
        _Object | None, _help("changes to the target's config.json, as a JSON object")
    ] = None
    tokenizer: Annotated[_Name | None, _help("the id or folder of another tokenizer")] = None
    chat_template: Annotated[_Name | None, _help("a Jinja chat template, or its file")] = None
    default_chat_template_kwargs: Annotated[
        _Object | None, _help("the chat template's usual variables, as a JSON object")
    ] = None
    seed: Annotated[
        int | None, _help("makes requests with no seed repeat from run to run: a whole number")
    ] = None
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        _help("whether logprobs follow a request's options: raw_logprobs or processed_logprobs"),
    ] = "raw_logprobs"
    enable_lora: Annotated[bool, _help("whether requests may have adapters: true or false")] = False
    lora_modules: Annotated[
        dict[_Name, _Name] | None, _help("adapters to serve, each as NAME=FOLDER or NAME=ID")
    ] = None
    adapter: Annotated[_Name | None, _help("the adapter of requests that name none")] = None
    max_loras: Annotated[
        int, Meta(ge=1, le=64), _help("the most adapters that run at once, 1 to 64")
    ] = 4
    max_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=512)] | None, _help("an adapter's largest rank, 1 to 512")
    ] = None
    language_model_only: Annotated[
        bool, _help("whether to refuse images, and leave any vision tower out: true or false")
    ] = False
    mmproj: Annotated[_Name | None, _help("the file with a GGUF model's vision tower")] = None
    mm_processor_kwargs: Annotated[
        _Object | None, _help("changes to the image processor's settings, as a JSON object")
    ] = None
    max_images: Annotated[int, Meta(ge=0), _help("images in one prompt, 0 or more")] = 100
    allowed_media_domains: Annotated[
        tuple[_Name, ...] | None, _help("the hosts that images may be fetched from, with commas")
    ] = None
    allowed_local_media_path: Annotated[
        _Name | None, _help("the folder whose images a file: URL may name")
    ] = None
    image_cache_gb: Annotated[
        float, Meta(ge=0, le=1e9), _help("host memory for encoded images, in GB, 0 or more")
    ] = 2
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        _help("whether the model generates, or embeds and scores: auto, generate or pooling"),
    ] = "auto"
    embedding_model: Annotated[_Name | None, _help("a model to serve embeddings beside it")] = None
    rerank_model: Annotated[_Name | None, _help("a cross-encoder to serve scores beside it")] = None
    client_tokenizer: Annotated[
        _Name | None, _help("the tokenizer of clients that send token ids to be embedded")
    ] = None
    mode: Annotated[
        Literal["pooled", "paired", "colocated", "plain", "auto"],
        _help("how stages are placed: pooled, paired, colocated, plain or auto"),
    ] = "pooled"
    planned_requests: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        _help("the concurrent requests that mode=auto plans for, 1 to 4096"),
    ] = None
    policy: Annotated[
        Literal["resident", "paper"], _help("how pooled batches are built: resident or paper")
    ] = "resident"
    profile: Annotated[_Name | None, _help("the costs of jobs: a measured file, paper or h100")] = (
        None
    )
    platform: Annotated[
        Literal["auto", "cpu", "gpu", "tpu"], _help("where workers run: auto, cpu, gpu or tpu")
    ] = "auto"
    worker_devices: Annotated[
        tuple[Annotated[int, Meta(ge=0, le=255)] | Literal["cpu"], ...] | None,
        _help("each worker's device, the drafts' first, as in 0,0,1 or cpu,0"),
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), _help("the share of each accelerator's memory to use, up to 1")
    ] = 0.92
    load_format: Annotated[
        Literal["auto", "dummy"], _help("where weights come from: auto, or dummy for random ones")
    ] = "auto"
    draft_workers: Annotated[int, Meta(ge=0, le=256), _help("draft processes, 0 to 256")] = 1
    target_workers: Annotated[int, Meta(ge=1, le=256), _help("target processes, 1 to 256")] = 1
    target_devices: Annotated[
        int, Meta(ge=1, le=64), _help("devices that one target worker spans, 1 to 64")
    ] = 1
    ray_address: Annotated[
        _Name | None, _help("a Ray cluster to place the workers on: host:port, or auto")
    ] = None
    depth: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_DEPTH)] | Literal["auto"],
        _help("tokens proposed in a round: auto, or 0 to 15"),
    ] = "auto"
    lookup: Annotated[
        bool, _help("whether to draft from earlier text and from grammars too: true or false")
    ] = False
    download_draft: Annotated[
        bool, _help("whether a draft that the engine chooses may be downloaded: true or false")
    ] = True
    quantization: Annotated[
        Literal["none", "int8", "fp8"],
        _help("how the target's weights are rounded as they load: none, int8 or fp8"),
    ] = "none"
    draft_quantization: Annotated[
        Literal["none", "int8", "fp8", "int4"],
        _help("how the draft's weights are rounded: none, int8, fp8 or int4"),
    ] = "none"
    enable_prefix_caching: Annotated[
        bool, _help("whether requests reuse the KV of a shared beginning: true or false")
    ] = True
    kv_cache_dir: Annotated[
        _Name | None, _help("a folder that keeps long prefixes' KV, through evictions and restarts")
    ] = None
    kv_cache_dir_gb: Annotated[
        float, Meta(gt=0, le=1e9), _help("the most that kv_cache_dir may hold, in GB, above 0")
    ] = 16
    weight_cache_gb: Annotated[
        float,
        Meta(ge=0, le=1e9),
        _help("disk for a CPU's packed weights, which hasten later starts, in GB, 0 or more"),
    ] = 32
    compile_behind: Annotated[
        bool, _help("whether a CPU serves before its rarer programs are compiled: true or false")
    ] = True
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"],
        _help("the type of activations and KV: auto, bfloat16 or float32"),
    ] = "auto"
    weight_dtype: Annotated[
        Literal["auto", "bfloat16", "float32"],
        _help("the type that the target's matrices are held in: auto, bfloat16 or float32"),
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], _help("the type of the KV: auto, which follows dtype, or fp8")
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "xla", "gpu", "tpu"], _help("whose kernels to use: auto, xla, gpu or tpu")
    ] = "auto"
    worker_cores: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _help("CPU cores that each worker has to itself, 1 or more"),
    ] = None
    worker_niceness: Annotated[
        int, Meta(ge=0, le=19), _help("how much nicer workers are than this process, 0 to 19")
    ] = 0
    max_draft_batch: Annotated[_Batch | None, _help("requests in a draft job, 1 to 1024")] = None
    max_target_batch: Annotated[_Batch | None, _help("requests in a verify job, 1 to 1024")] = None
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None, _help("tokens in a prompt and its output, 2 or more")
    ] = None
    kv_tokens: Annotated[_Tokens | None, _help("tokens of KV on each worker, 16 or more")] = None
    host_kv_tokens: Annotated[
        _Tokens | None, _help("tokens of KV in the host store, 16 or more")
    ] = None
    draft_interval_ms: Annotated[
        _Milliseconds, _help("how long a request may await a fuller draft batch, in ms, 0 or more")
    ] = 160
    target_interval_ms: Annotated[
        _Milliseconds, _help("how long one may await a fuller verify batch, in ms, 0 or more")
    ] = 130
    slack_ms: Annotated[
        _Milliseconds, _help("how much later still a fuller batch may start, in ms, 0 or more")
    ] = 30
    worker_timeout_s: Annotated[
        _Seconds, _help("how long a worker may be silent, in seconds, 1 or more")
    ] = 10
    job_timeout_s: Annotated[
        _Seconds, _help("how long one job or copy may take, in seconds, 1 or more")
    ] = 300
    outage_timeout_s: Annotated[
        _Seconds, _help("how long requests wait for a target worker, in seconds, 1 or more")
    ] = 180

    @property
    def pinned_model(self) -> str:
        """With its revision, as any model may be named."""
        return f"{self.model}@{self.revision}" if self.revision else self.model

    @property
    def max_depth(self) -> int:
        return STEPWISE_DEPTH if self.depth == "auto" else self.depth


_QWEN3 = {"model": "Qwen/Qwen3-8B", "draft_model": "Qwen/Qwen3-0.6B", "platform": "gpu"}
_BATCHES_OF_256 = {"max_draft_batch": 256, "max_target_batch": 256}
_ONE_H100 = {**_QWEN3, "mode": "colocated", "max_target_batch": 128}
_DSPARK = "deepseek-ai/dspark_qwen3_8b_block7"

NAMED_CONFIGS: dict[str, dict[str, Any]] = {
    "rtx4090x4": {
        **_QWEN3,
        "profile": "paper",
        "draft_workers": 2,
        "target_workers": 2,
        "depth": 4,
        "max_draft_batch": 128,
        "max_target_batch": 32,
        "draft_interval_ms": 160,
        "target_interval_ms": 130,
        "slack_ms": 30,
    },
    "rtx4090": {**_QWEN3, "mode": "colocated", "max_target_batch": 16},
    "h100": {**_QWEN3, "mode": "colocated", "max_target_batch": 256},
    "h100x8": {**_QWEN3, **_BATCHES_OF_256, "draft_workers": 3, "target_workers": 5},
    "h100x8-32b": {
        **_QWEN3,
        "model": "Qwen/Qwen3-32B",
        "draft_workers": 2,
        "target_workers": 3,
        "target_devices": 2,
        **_BATCHES_OF_256,
    },
    "h100-dspark": {**_ONE_H100, "draft_model": _DSPARK},
    "h100-dflash": {**_ONE_H100, "draft_model": "z-lab/Qwen3-8B-DFlash-b16"},
    "h100-eagle3": {**_ONE_H100, "draft_model": "AngelSlim/Qwen3-8B_eagle3"},
    "h100-mtp": {**_ONE_H100, **dict.fromkeys(("model", "draft_model"), "Qwen/Qwen3.5-27B")}
    | {"max_target_batch": 32},
    "h100x8-dspark": {**_QWEN3, **_BATCHES_OF_256, "draft_model": _DSPARK, "target_workers": 7},
    "v5e-8b": {**_QWEN3, "platform": "tpu", "draft_workers": 2, "target_devices": 2},
    "v5e": {
        **_QWEN3,
        "model": "Qwen/Qwen3-1.7B",  # The 8B's weights alone would fill a chip.
        "platform": "tpu",
        "target_workers": 3,
    },
    "cpu": {
        "model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "draft_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "platform": "cpu",
        "draft_quantization": "int8",
        "lookup": True,
    },
    "tiny": {"model": "random:tiny", "draft_model": "random:tiny-draft", "platform": "cpu"},
}

OPTION_TYPES = {field.name: field.type for field in msgspec.structs.fields(Config)}


# They stand in for a part of the target's files.
OVERRIDES = (
    "override_generation_config",
    "hf_overrides",
    "tokenizer",
    "chat_template",
    "default_chat_template_kwargs",
)


def describe_option(name: str) -> str:
    return OPTION_TYPES[name].__metadata__[-1].description


def is_switch(name: str) -> bool:
    return name in OPTION_TYPES and OPTION_TYPES[name].__origin__ is bool


def check_name(name: str, known: Collection[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"did you mean {close[0]}?" if close else f"use {', '.join(dict.fromkeys(known))}."
        raise ConfigError(f"Unknown option {name!r}; {remedy}")


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are not None, each as its own type."""
    checked = {}
    for name, value in options.items():
        check_name(name, OPTION_TYPES)
        if value is None:
            continue
        plain = os.fspath(value) if isinstance(value, os.PathLike) else value
        if name == "depth":
            plain = _as_number(value)
        if name == "worker_devices" and isinstance(value, str):
            plain = [_as_number(each.strip().lower()) for each in value.split(",")]
        if name == "allowed_media_domains" and isinstance(value, str):
            plain = re.findall(r"""[^\s,"']+""", value.strip("[] "))
        try:
            if isinstance(value, str) and OPTION_TYPES[name].__origin__ == _Object | None:
                plain = msgspec.json.decode(value)
            if name == "lora_modules":
                plain = _named_paths(value)
            checked[name] = msgspec.convert(plain, OPTION_TYPES[name], strict=False)
        except (msgspec.DecodeError, KeyError, TypeError):
            raise ConfigError(
                f"{name} cannot be {value!r}. It is {describe_option(name)}."
            ) from None
    if "max_model_len" in (overrides := checked.get("hf_overrides", {})):  # vLLM reads it there.
        checked["hf_overrides"] = overrides = dict(overrides)
        checked = check_options({"max_model_len": overrides.pop("max_model_len")}) | checked
    return checked


def _named_paths(value: Any) -> dict[str, str]:
    """From a mapping, or from vLLM's entries: `NAME=PATH`, or an object with a name and a path."""
    if isinstance(value, str):
        value = msgspec.json.decode(f"[{value}]") if value.startswith("{") else value.split(",")
    pairs = []
    for entry in [value] if isinstance(value, Mapping) else value:
        if isinstance(entry, str):
            name, _, path = entry.partition("=")
            pairs.append((name, path))
        elif "path" in entry:
            pairs.append((entry["name"], entry["path"]))
        else:
            pairs += dict(entry).items()
    if len(dict(pairs)) < len(pairs):
        raise ConfigError("lora_modules has a name twice; give each adapter its own.")
    return {name: os.fspath(path) for name, path in pairs}


def _as_number(value: Any) -> Any:
    """msgspec would try a string only against the words that an option also takes."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """A JSON or TOML file that has been read. It can stand wherever its path could."""

    path: Path
    options: Mapping[str, Any] = dataclasses.field(repr=False)  # They are not yet checked.

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> Self:
        path = Path(source).expanduser()
        if not path.is_file():
            names = ", ".join(NAMED_CONFIGS)
            raise ConfigError(
                f"Unknown config {str(source)!r}; use {names}, or a JSON or TOML file."
            )
        try:
            text = decode_text(path.read_bytes())
            is_json = text.lstrip().startswith("{")
            written = msgspec.json.decode(text) if is_json else tomllib.loads(text)
            check_version(written.pop("version", 1), FILE_VERSION)
            options = {name.replace("-", "_"): value for name, value in written.items()}
            if len(options) < len(written):
                raise ConfigError("it has a name twice, with dashes and with underscores.")
        except (OSError, ValueError) as error:
            raise cls(path, {}).error(error) from None
        return cls(path, options)

    def error(self, cause: Exception) -> ConfigError:
        return ConfigError(f"Cannot use config file {self.path}: {cause}")

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def read_config(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The options of a named config, or of a file. A file may name a `config` to start from."""
    if isinstance(source, str) and source in NAMED_CONFIGS:
        return dict(NAMED_CONFIGS[source])
    file = source if isinstance(source, ConfigFile) else ConfigFile.read(source)
    options = dict(file.options)
    base = options.pop("config", None)
    try:
        if base is not None and str(base) not in NAMED_CONFIGS:
            raise ConfigError(f"its config must be one of {', '.join(NAMED_CONFIGS)}.")
        return NAMED_CONFIGS.get(base, {}) | check_options(options)
    except ConfigError as error:
        raise file.error(error) from None


def check_version(found: Any, newest: int) -> None:
    """Of a file that people edit, and so may put in quotes."""
    try:
        version = msgspec.convert(found, Annotated[int, Meta(ge=1)], strict=False)
    except msgspec.ValidationError:
        raise ConfigError(f"its version is {found!r}; write the number {newest}.") from None
    if version > newest:
        raise ConfigError(f"it has version {version}, not {newest}; upgrade nebulajax.")


def decode_text(raw: bytes) -> str:
    """UTF-8, -16 or -32, by the rule of JSON's standard."""
    return raw.decode(json.detect_encoding(raw))
