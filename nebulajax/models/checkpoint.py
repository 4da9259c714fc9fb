"""Opens a Hugging Face id or folder, without loading its weights."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.errors
import llguidance
import tokenizers

from nebulajax.errors import ConfigError
from nebulajax.models import known, tiny
from nebulajax.models.grammar import Vocabulary
from nebulajax.models.spec import read_spec
from nebulajax.models.tokenizer import Tokenizer
from nebulajax.models.weights import Weights, find_weights

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"

# A process keeps to one revision of each model, or a worker that is added could get other weights.
_snapshots: dict[str, Path] = {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    weights: Weights
    tokenizer: Tokenizer
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]  # From `generation_config.json`.
    folder: Path | None = None  # Random weights have none.

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        backend = self.tokenizer.backend
        return Vocabulary(
            tokenizer_json=backend.to_str(),
            size=max(self.weights.spec.vocab_size, backend.get_vocab_size()),
            eos_token_ids=tuple(sorted(self.eos_token_ids)),
        )

    @functools.cached_property
    def grammar_tokens(self) -> llguidance.LLTokenizer | None:
        return self.vocabulary.load()

    def token_bytes(self, token: int) -> bytes:
        """One token's own, which need not be whole characters."""
        tokens = self.grammar_tokens
        if tokens is None or tokens.is_special_token(token):
            return self.tokenizer.decode([token], skip_special_tokens=False).encode()
        return tokens.decode_bytes([token])


def open_checkpoint(name: str, *, dummy: bool = False) -> Checkpoint:
    """`name` is a folder, a Hugging Face id, or one of the built-in random models.

    A dummy has the model's shape and type, with random weights and a token for each byte.
    """
    try:
        if dummy or name in tiny.SPECS:
            return Checkpoint(
                weights=_random_weights(name),
                tokenizer=tiny.byte_tokenizer(),
                eos_token_ids=frozenset([tiny.EOS_TOKEN_ID]),
                sampling_defaults={},
            )
        return _read_folder(_folder_of(name, with_weights=True))
    except ConfigError as error:
        raise ConfigError(f"Cannot load model {name!r}: {error}.") from None


def _random_weights(name: str) -> Weights:
    if spec := (tiny.SPECS | known.SPECS).get(name):
        return Weights(spec=spec, dtype="bfloat16")
    config = _read_json(_folder_of(name, with_weights=False) / "config.json")
    dtype = config.get("dtype") or config.get("torch_dtype")
    is_usual = dtype in ("float16", "float32")
    return Weights(spec=read_spec(config), dtype=str(dtype) if is_usual else "bfloat16")


def _folder_of(name: str, *, with_weights: bool) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder.absolute()  # A worker may restart after the working folder has changed.
    if (known_folder := _snapshots.get(name)) and known_folder.is_dir():
        return known_folder
    if folder.exists():
        raise ConfigError("it is a file; name a folder with config.json and safetensors weights")
    try:
        # The config comes first, so that an unsupported model is refused before its weights come.
        config = Path(huggingface_hub.hf_hub_download(name, "config.json"))
        read_spec(_read_json(config))
        if not with_weights:
            return config.parent
        wanted = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors*"]
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
        _snapshots[name] = folder
        return folder
    except huggingface_hub.errors.HFValidationError:
        raise ConfigError("there is no such folder; check the path") from None
    except ConfigError:
        raise
    except Exception as error:  # The hub's HTTP client has its own, which vary by version.
        raise ConfigError(
            f"it is no folder, and Hugging Face did not supply it ({type(error).__name__}); check "
            "the name and the connection, and set HF_TOKEN if the model is gated"
        ) from None


def _read_folder(folder: Path) -> Checkpoint:
    config = _read_json(folder / "config.json")
    generation = _read_json(folder / "generation_config.json", optional=True)
    weights = find_weights(read_spec(config), _weight_files(folder))
    tokenizer = _read_tokenizer(folder)
    eos_token_ids: set[int] = set()
    for source in (config, generation):
        eos = source.get("eos_token_id")
        eos_token_ids.update([eos] if isinstance(eos, int) else eos or [])
    # Chat fine-tunes of a base model often name their end of turn only in the tokenizer.
    if (
        named := tokenizer.backend.token_to_id(tokenizer.named_tokens.get("eos_token", ""))
    ) is not None:
        eos_token_ids.add(named)
    return Checkpoint(
        folder=folder,
        weights=weights,
        tokenizer=tokenizer,
        eos_token_ids=frozenset(eos_token_ids),
        sampling_defaults={
            name: generation[name]
            for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
            if generation.get(name) is not None
        },
    )


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE_FILE).exists():
        return [folder / _SINGLE_FILE]
    if (folder / _INDEX).exists():
        shards = _read_json(folder / _INDEX).get("weight_map", {}).values()
        return [folder / shard for shard in sorted(set(shards))]
    raise ConfigError(f"it has no {_SINGLE_FILE} or {_INDEX}; convert its weights to safetensors")


def _read_tokenizer(folder: Path) -> Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing more specific.
        raise ConfigError(
            f"cannot read tokenizer.json ({error}); save the model's tokenizer beside its weights"
        ) from None
    backend.no_truncation()
    backend.no_padding()
    config = _read_json(folder / "tokenizer_config.json", optional=True)
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if (path := folder / "chat_template.jinja").exists():
        template = path.read_text(encoding="utf-8-sig")
    named_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return Tokenizer(backend=backend, chat_template=template, named_tokens=named_tokens)


def _read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if not path.exists():
        if optional:
            return {}
        raise ConfigError(f"it has no {path.name}; name the folder that holds the model's files")
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path.name} ({error}); repair or replace it") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path.name} is not a JSON object; repair or replace it")
    return content
