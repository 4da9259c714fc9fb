"""A job's `--help`: what it does, examples, the flags that most people need, and then the rest."""

import shutil
import sys
import textwrap
from collections.abc import Sequence

from absl import flags

# By task. A flag that is in none of these is listed as its job's own.
GROUPS = {
    "The model": "model config revision tokenizer chat_template default_chat_template_kwargs "
    "generation_config override_generation_config hf_overrides load_format",
    "Prompts and results": "prompt prompts output system template chat chat_template_kwargs "
    "prompt_format prompt_field encoding row_settings json history",
    "Sampling": "max_tokens min_tokens temperature top_p top_k min_p presence_penalty "
    "frequency_penalty repetition_penalty seed stop ignore_eos n logprobs logprobs_mode "
    "json_schema choices",
    "Images": "image language_model_only mmproj mm_processor_kwargs max_images "
    "allowed_media_domains allowed_local_media_path image_cache_gb",
    "Embeddings": "embedding_model rerank_model runner client_tokenizer",
    "LoRA": "enable_lora lora_modules adapter max_loras max_lora_rank",
    "Connections and access": "url host port served_model_name api_key admin_key allowed_origins "
    "allowed_hosts forwarded_allow_ips",
    "Logs": "log_level log_format access_log",
    "Overload and failures": "max_queued_requests request_timeout_s drain_s worker_timeout_s "
    "job_timeout_s outage_timeout_s",
    "Memory and precision": "max_model_len quantization dtype weight_dtype kv_cache_dtype "
    "gpu_memory_utilization kv_tokens host_kv_tokens",
    "Speculation": "draft_model depth lookup download_draft draft_quantization",
    "Caches and starting": "enable_prefix_caching kv_cache_dir kv_cache_dir_gb weight_cache_gb "
    "compile_behind",
    "Devices and workers": "platform mode target_workers draft_workers target_devices "
    "worker_devices worker_cores worker_niceness ray_address kernels",
    "Tuning the scheduler": "max_target_batch max_draft_batch policy profile planned_requests "
    "draft_interval_ms target_interval_ms slack_ms",
}
GROUPED = {name for names in GROUPS.values() for name in names.split()}

_WORDS = ("-h", "--help", "-help", "--helpshort")
_FLAG_COLUMNS = 26
_MOST_COLUMNS = 110
_CLOSING = (
    "A name may have dashes or underscores, and --noNAME turns a switch off. The file that "
    "--config names may hold any of these. The engine chooses what you leave open."
)


def is_asked_for(arguments: Sequence[str]) -> bool:
    return any(word in _WORDS for word in arguments)


def job_flags() -> dict[str, flags.Flag]:
    """Those of the job that is running, without absl's own."""
    return {flag.name: flag for flag in flags.FLAGS.get_flags_for_module(sys.argv[0])}


def text(docstring: str, most_used: Sequence[str]) -> str:
    """`docstring` has a summary, and then examples."""
    columns = min(max(shutil.get_terminal_size().columns, 60), _MOST_COLUMNS)
    summary, _, examples = docstring.strip().partition("\n\n")
    sections = [textwrap.fill(summary, columns), textwrap.indent(examples, "  ")]

    unlisted = job_flags()
    has_engine = "config" in unlisted
    groups = {
        "Most used": most_used,
        "This job": [name for name in unlisted if name not in GROUPED],
        **{title: names.split() for title, names in GROUPS.items()},
    }
    for title, names in groups.items():
        if lines := [_line(unlisted.pop(name), columns) for name in names if name in unlisted]:
            sections.append("\n".join([f"{title}:", *lines]))
    if has_engine:
        sections.append(textwrap.fill(_CLOSING, columns))
    return "\n\n".join(filter(None, sections))


def _line(flag: flags.Flag, columns: int) -> str:
    meaning = flag.help.partition(";\n")[0]  # absl adds a line to those that may be repeated.
    if flag.boolean:
        meaning = meaning.removesuffix(": true or false") + (" (on)" if flag.default else "")
    elif flag.default not in (None, "", "{}", []):
        meaning += f" (default: {flag.default})"
    name = f"  --{flag.name}  "
    lines = textwrap.wrap(meaning, columns - _FLAG_COLUMNS, break_on_hyphens=False)
    if len(name) > _FLAG_COLUMNS:
        lines.insert(0, "")
    return (name.ljust(_FLAG_COLUMNS) + f"\n{'':{_FLAG_COLUMNS}}".join(lines)).replace("  \n", "\n")
