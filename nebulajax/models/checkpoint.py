"""Opens a Hugging Face id or folder, without loading its weights."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import llguidance

from nebulajax.errors import ConfigError, one_line
from nebulajax.models.built_in import EOS_TOKEN_ID, KNOWN_CONFIGS, TINY_CONFIGS, byte_tokenizer
from nebulajax.models.families import FAMILIES
from nebulajax.models.folder import Folder
from nebulajax.models.spec import ModelSpec
from nebulajax.models.weights import Weights, find_weights
from nebulajax.text.grammar import Vocabulary
from nebulajax.text.tokenizer import TOKENIZER_FILES, Tokenizer, read_tokenizer
from nebulajax.text.transformers_import import load_transformers

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]  # As in `config.json`.
    weights: Weights
    tokenizer: Tokenizer
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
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
        if not dummy and name not in TINY_CONFIGS:
            return _read_folder(Folder(name))
        given = KNOWN_CONFIGS.get(name) or Folder(name).read_json("config.json")
        dtype, (_, spec) = given.get("dtype") or given.get("torch_dtype"), _read_config(given)
        weights = Weights(spec=spec, dtype=dtype if dtype in ("float16", "float32") else "bfloat16")
        return Checkpoint(given, weights, byte_tokenizer(), frozenset([EOS_TOKEN_ID]))
    except ConfigError as error:
        raise ConfigError(f"Cannot load model {name!r}: {error}.") from None


def _read_config(given: dict[str, Any]) -> tuple[Any, ModelSpec]:
    """As transformers reads it, and as we do. Whatever is not implemented is refused by name."""
    try:
        family = FAMILIES.get(kind := given.get("model_type", ""))
        found = (given.get("architectures") or [family.ARCHITECTURE if family else kind])[0]
        if not family or found != family.ARCHITECTURE:
            supported = " or ".join(each.ARCHITECTURE for each in FAMILIES.values())
            raise ConfigError(f"architecture {found} is not implemented; use a {supported} model")
        if quantization := given.get("quantization_config"):
            method = quantization.get("quant_method", "unknown")
            raise ConfigError(f"{method} quantization is not implemented; use unquantized weights")
        given = copy.deepcopy(given)
        # Users add YaRN by the older name, for which transformers would forget the model's theta.
        if given.get("rope_scaling") and "rope_theta" in (given.get("rope_parameters") or {}):
            given["rope_scaling"].setdefault("rope_theta", given["rope_parameters"]["rope_theta"])
        config = load_transformers().CONFIG_MAPPING[kind].from_dict(given)
        return config, family.read_spec(config)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"config.json has a bad value ({one_line(error)}); repair it") from None


def _read_folder(folder: Folder) -> Checkpoint:
    """The weights come last, so that a model which cannot be used is refused before they do."""
    config, spec = _read_config(given := folder.read_json("config.json"))
    config.name_or_path = folder.id  # By which transformers mends some tokenizers.
    folder.fetch("generation_config.json", *TOKENIZER_FILES, enough="tokenizer.json")
    generation = folder.read_json("generation_config.json", optional=True)
    tokenizer = read_tokenizer(folder.path, config)
    # Chat fine-tunes of a base model often name their end of turn only in the tokenizer.
    eos: list[Any] = [tokenizer.loaded.eos_token_id]
    for named in (given.get("eos_token_id"), generation.get("eos_token_id")):
        eos += named if isinstance(named, list) else [named]
    eos_token_ids = frozenset(each for each in eos if each in range(spec.vocab_size))
    defaults = {name: generation[name] for name in _SAMPLING if generation.get(name) is not None}
    weights = find_weights(spec, *folder.weight_files())
    return Checkpoint(given, weights, tokenizer, eos_token_ids, defaults, folder.path)
