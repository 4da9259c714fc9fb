"""vLLM's options and flags: what each becomes here. `docs/vllm.md` is made from the table."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nebulajax.config import OWN_HEAD
from nebulajax.errors import ConfigError

_log = logging.getLogger(__name__)

Options = dict[str, Any]

_SAID_BY_CHECKPOINT = "awq awq_marlin gptq gptq_marlin compressed-tensors gguf mxfp4"


class Meaning(NamedTuple):
    here: str
    convert: Callable[[Any], Options] | None = None  # With none, it has no effect.
    neutral: tuple[Any, ...] | None = None  # If there are these, any other value is refused.


def _renamed(name: str) -> Meaning:
    return Meaning(f"Sets `{name}`.", lambda value: {name: value})


def _valued(name: str, values: Mapping[str, str]) -> Meaning:
    groups = {own: [each for each in values if values[each] == own] for own in values.values()}
    text = " ".join(f"{', '.join(theirs)}: taken as `{own}`." for own, theirs in groups.items())

    def convert(value: Any) -> Options:
        if own := values.get(str(value).removeprefix("torch.")):
            _log.warning("%s=%s is taken as %s.", name, value, own)
        return {name: own or value}

    return Meaning(f"The same. {text}", convert)


def _length(value: Any) -> Options:
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value)):
        value = int(float(found[1]) * {"k": 1000, "K": 1024, "m": 10**6, "M": 2**20}[found[2]])
    return {} if str(value) in ("-1", "auto") else {"max_model_len": value}


def _object(name: str, value: Any) -> Options:
    try:
        return dict(json.loads(value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise ConfigError(f"{name} must be a JSON object, not {value!r:.60}.") from None


def _speculation(value: Any) -> Options:
    given = _object("speculative_config", value)
    method = str(given.pop("method", ""))
    model = given.pop("model", None)
    options = {"depth": given.pop("num_speculative_tokens", "auto")}
    if method in ("ngram", "ngram_gpu", "suffix") or model in ("ngram", "[ngram]"):
        options |= {"lookup": True, "draft_workers": 0}
    elif method.endswith("mtp") or (model and method in ("", "draft_model", *_HEADS)):
        revision = given.pop("revision", None)
        options["draft_model"] = (f"{model}@{revision}" if revision else model) or OWN_HEAD
    else:
        raise ConfigError(
            f"speculative_config needs a model (a draft, or a head of {', '.join(_HEADS)}), or the "
            f"method ngram or mtp; {method or 'no method'} is not implemented."
        )
    for name in given:
        _log.warning("Ignoring %s in speculative_config: it has no meaning here.", name)
    return options


def _media_limits(value: Any) -> Options:
    limit = _object("limit_mm_per_prompt", value).get("image")
    count = limit.get("count") if isinstance(limit, Mapping) else limit
    return {} if count is None else {"max_images": count}


def _task(value: Any) -> Options:
    if value in ("embed", "embedding", "score"):
        return {"runner": "pooling"}
    if value not in ("auto", "none", "generate"):
        raise ConfigError(f"The task {value!r:.40} is not implemented; use embed or score.")
    return {"runner": value} if value == "generate" else {}


def _each(names: str, here: str, neutral: tuple[Any, ...] | None = None) -> dict[str, Meaning]:
    return dict.fromkeys(names.split(), Meaning(here, None, neutral))


_HEADS = ("eagle3", "dflash", "dspark")

NAMES = {
    "tensor_parallel_size": _renamed("target_devices"),
    "data_parallel_size": _renamed("target_workers"),
    "max_num_seqs": _renamed("max_target_batch"),
    "speculative_config": Meaning(
        "Its `model` sets `draft_model`, and `num_speculative_tokens` sets `depth`. The method "
        "`ngram` sets `lookup`, and `mtp` takes the target's own head.",
        _speculation,
    ),
    "limit_mm_per_prompt": Meaning("Its `image` sets `max_images`.", _media_limits),
    "mm_processor_cache_gb": _renamed("image_cache_gb"),
    "task": Meaning("`embed` and `score` set `runner` to `pooling`.", _task),
    "convert": Meaning("As `task`.", _task),
    "rope_scaling": Meaning(
        "Sets that in `hf_overrides`.",
        lambda value: {"hf_overrides": {"rope_scaling": _object("rope_scaling", value)}},
    ),
    "max_model_len": Meaning("The same, also as `32k`, `32K` or `auto`.", _length),
    "dtype": _valued("dtype", {"half": "auto", "float16": "auto", "float": "float32"}),
    "kv_cache_dtype": _valued("kv_cache_dtype", dict.fromkeys(["fp8_e4m3", "fp8_e5m2"], "fp8")),
    "quantization": _valued("quantization", dict.fromkeys(_SAID_BY_CHECKPOINT.split(), "none")),
    "load_format": _valued(
        "load_format", dict.fromkeys(["safetensors", "pt", "gguf", "mistral"], "auto")
    ),
    "generation_config": _valued("generation_config", {"vllm": "none"}),
    **_each(
        "enable_auto_tool_choice tool_call_parser reasoning_parser enable_reasoning "
        "chat_template_content_format",
        "Tools and reasoning are always read, by the markup that the chat template shows.",
    ),
    **_each("trust_remote_code", "No checkpoint's own code is ever run."),
    **_each("enable_sleep_mode", "Every engine can sleep."),
    **_each(
        "max_cpu_loras lora_dtype fully_sharded_loras",
        "Adapters wait on disk, and follow the model's type and devices.",
    ),
    **_each("download_dir", "Set `HF_HUB_CACHE` to move downloads."),
    **_each(
        "enable_chunked_prefill max_num_batched_tokens block_size async_scheduling swap_space "
        "num_scheduler_steps scheduling_policy",
        "The scheduler sizes chunks, pages and the host store by itself.",
    ),
    **_each(
        "enforce_eager compilation_config max_seq_len_to_capture attention_backend "
        "disable_custom_all_reduce distributed_executor_backend enable_expert_parallel "
        "guided_decoding_backend structured_outputs_config tokenizer_mode config_format",
        "There is one way to do that here.",
    ),
    **_each(
        "mm_processor_cache_type mm_encoder_tp_mode skip_mm_profiling",
        "A tower runs in a process of its own.",
    ),
    **_each(
        "disable_log_requests enable_log_requests disable_log_stats uvicorn_log_level max_log_len "
        "disable_uvicorn_access_log",
        "Use `log_level` and `access_log`. Prompts are never logged.",
    ),
    **_each(
        "enable_prompt_tokens_details enable_request_id_headers max_logprobs allow_credentials "
        "allowed_methods allowed_headers",
        "Replies have one form.",
    ),
    **_each("pipeline_parallel_size", "Use `tensor_parallel_size`.", (1,)),
    **_each("cpu_offload_gb", "Use a quantized model, or more devices.", (0,)),
    **_each("pooler_config", "The checkpoint's own pooling is used.", ()),
    **_each("ssl_keyfile ssl_certfile root_path uds middleware", "Use a proxy for that.", ()),
}
SHORT_FLAGS = {"tp": "tensor_parallel_size", "dp": "data_parallel_size", "q": "quantization"}
SHORT_FLAGS |= {"pp": "pipeline_parallel_size", "sc": "speculative_config"}
# As flags, these take no value.
SWITCH = re.compile(
    r"(enable|disable|allow)_.*|trust_remote_code|enforce_eager|async_scheduling"
    r"|fully_sharded_loras|skip_mm_profiling"
)


def translate(given: Mapping[str, Any]) -> Options:
    """Our own options pass through. What has no effect is named in the log."""
    options: Options = {}
    for name, value in given.items():
        if value is None or not (meaning := NAMES.get(name)):
            own = {} if value is None and name in NAMES else {name: value}
        elif meaning.convert:
            own = meaning.convert(value)
        elif meaning.neutral is None:
            _log.warning("Ignoring %s. %s", name, meaning.here)
            continue
        elif value in meaning.neutral or value in [*map(str, meaning.neutral)]:
            continue
        else:
            raise ConfigError(f"{name} is not implemented. {meaning.here}")
        for key in own.keys() & options.keys():
            if str(own[key]) != str(options[key]):
                raise ConfigError(f"{key} is set twice, once under vLLM's name; give one of them.")
        options |= own
    return options


def as_table() -> str:
    groups: dict[Meaning, list[str]] = {}
    for name, meaning in NAMES.items():
        groups.setdefault(meaning, []).append(f"`{name}`")
    lines = ["| In vLLM | Here |", "|---|---|"]
    for own, names in groups.items():
        fate = "" if own.convert else "Ignored. " if own.neutral is None else "**Refused.** "
        lines.append(f"| {', '.join(names)} | {fate}{own.here} |")
    return "\n".join(lines)
