"""Opens a model that embeds or scores texts, with all that sentence-transformers' files declare."""

import dataclasses
import logging
from typing import Any

from nebulajax.errors import ConfigError, one_line
from nebulajax.models.configs import as_transformers_has_it, read_config
from nebulajax.models.encoders.families import ENCODER_FAMILIES
from nebulajax.models.encoders.pooling import ACTIVATIONS, MODES, Dense, Pooling
from nebulajax.models.encoders.spec import TextEncoderSpec
from nebulajax.models.loading.built_in import KNOWN_CONFIGS
from nebulajax.models.loading.declared_quantization import quantization_of
from nebulajax.models.loading.encoder_weights import EncoderWeights, StoredTensors
from nebulajax.models.loading.folder import Folder
from nebulajax.models.loading.gguf_names import find_gguf
from nebulajax.models.loading.inventory import find_weights
from nebulajax.models.loading.weights import Weights
from nebulajax.text.tokenizer import TOKENIZER_FILES, Tokenizer, read_tokenizer

_log = logging.getLogger(__name__)

_MODULES = "modules.json"
_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
_OLDER_MODE_NAMES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_OLDER_MODE_NAMES |= {"weightedmean": "weightedmean_tokens"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolingCheckpoint:
    spec: TextEncoderSpec | None  # Otherwise it is a decoder.
    weights: EncoderWeights | Weights
    pooling: Pooling
    normalizes: bool = False
    score_activation: str | None = None  # If it is a cross-encoder.
    size: int  # Of what it gives.
    tokenizer: Tokenizer
    lowercases: bool
    prefix: str  # Of every text.
    vocab_size: int
    max_tokens: int  # As it declares, which may be fewer than it has positions for.
    max_positions: int


def declares_pooling(name: str) -> bool:
    """Whether a model is one that gives embeddings or scores."""
    try:
        if name in KNOWN_CONFIGS or find_gguf(name):
            return False
        folder = Folder(name)
        if folder.read_json("config.json").get("model_type") in ENCODER_FAMILIES:
            return True
        folder.fetch(_MODULES)
        return (folder.path / _MODULES).exists()
    except ConfigError as error:
        raise ConfigError(f"Cannot load model {name!r}: {error}.") from None


def open_pooling_checkpoint(name: str) -> PoolingCheckpoint:
    try:
        if find_gguf(name):
            raise ConfigError("embeddings from a GGUF file are not implemented; use safetensors")
        return _open(Folder(name))
    except ConfigError as error:
        raise ConfigError(f"Cannot load model {name!r}: {error}.") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(
            f"Cannot load model {name!r}: its settings have a bad value ({one_line(error)})."
        ) from None


def _open(folder: Folder) -> PoolingCheckpoint:
    given = folder.read_json("config.json")
    if "AutoModel" in given.get("auto_map", {}):
        raise ConfigError("it needs code of its own, which is never run")
    folder.fetch(*TOKENIZER_FILES, "vocab.txt", "sentencepiece.bpe.model", _MODULES, *_SETTINGS)
    settings = {k: v for n in _SETTINGS for k, v in folder.read_json(n, optional=True).items()}
    is_scorer = any("SequenceClassification" in name for name in given.get("architectures") or ())
    if given.get("model_type") in ENCODER_FAMILIES:
        config, found = _open_encoder(folder, given, settings, is_scorer=is_scorer)
    elif is_scorer:
        raise ConfigError(f"a reranker must be of the kinds {', '.join(ENCODER_FAMILIES)}")
    else:
        config, found = _open_decoder(folder, given)
    prefix = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
    if not is_scorer:
        usual_mode = "mean" if found["spec"] else "lasttoken"
        found |= _read_modules(folder, found["size"], usual_mode, has_prefix=bool(prefix))
    tokenizer = read_tokenizer(folder.path, config, None, names_its_class=True)
    declared = settings.get("max_seq_length") or tokenizer.loaded.model_max_length
    return PoolingCheckpoint(
        tokenizer=tokenizer,
        lowercases=bool(settings.get("do_lower_case")),
        prefix=prefix,
        max_tokens=int(min(declared, found["max_positions"])),
        **found,
    )


def _open_encoder(
    folder: Folder, given: dict[str, Any], settings: dict[str, Any], *, is_scorer: bool
) -> tuple[Any, dict[str, Any]]:
    """Transformers' config, and fields of `PoolingCheckpoint`."""
    family = ENCODER_FAMILIES[given["model_type"]]
    config = as_transformers_has_it(given)
    spec = family.read_spec(config)
    stored = StoredTensors(*folder.weight_files())
    found = {
        "spec": spec,
        "weights": stored.weights_for(spec.shapes(), family.NAMING),
        "size": spec.stack.hidden_size,
        "vocab_size": spec.vocab_size,
        "max_positions": spec.max_positions,
    }
    if not is_scorer:
        return config, found
    if config.num_labels != 1:
        raise ConfigError(f"it tells {config.num_labels} classes apart, and a reranker has one")
    activation = (
        settings.get("activation_fn")
        or given.get("sentence_transformers", {}).get("activation_fn")
        or given.get("sbert_ce_default_activation_function")
    )
    pooling = family.read_scorer(config, stored.array)
    return config, found | {
        "pooling": pooling,
        "size": 1,
        "score_activation": _activation(activation or "sigmoid"),
    }


def _open_decoder(folder: Folder, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Its head is of no use, and is often left out."""
    config, spec = read_config(given | {"architectures": None})
    if spec.is_recurrent:
        raise ConfigError("embeddings from a recurrent model are not implemented")
    spec = spec.replace(tied_embeddings=True).for_context(None)
    weights = find_weights(spec, *folder.weight_files(), quantization_of(given))
    return config, {
        "spec": None,
        "weights": dataclasses.replace(weights, spec=spec, kv_scales=()),
        "size": spec.hidden_size,
        "vocab_size": spec.vocab_size,
        "max_positions": spec.max_positions,
    }


def _read_modules(
    folder: Folder, size: int, usual_mode: str, *, has_prefix: bool
) -> dict[str, Any]:
    modules = folder.read_json(_MODULES, optional=True, kind=list)
    if not modules:
        _log.warning("%s declares no pooling, so it gets %s.", folder.name, usual_mode)
        return {"pooling": Pooling((usual_mode,))}
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    normalizes = kinds[-1] == "Normalize"
    dense = modules[2 : len(modules) - normalizes]
    if kinds != ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalizes]:
        raise ConfigError(
            f"its modules are {', '.join(kinds)}, and only a Transformer, a Pooling, any Dense "
            "ones and a Normalize are implemented"
        )
    settings = _settings_of(folder, modules[1])
    if has_prefix and not settings.get("include_prompt", True):
        raise ConfigError("a default prompt with include_prompt=false is not implemented")
    modes = _modes_of(settings)
    steps = tuple(_read_dense(folder, module) for module in dense)
    return {
        "pooling": Pooling(modes, steps),
        "normalizes": normalizes,
        "size": len(steps[-1].weight) if steps else size * len(modes),
    }


def _settings_of(folder: Folder, module: dict[str, Any]) -> dict[str, Any]:
    folder.fetch(name := f"{module['path']}/config.json")
    return folder.read_json(name)


def _modes_of(settings: dict[str, Any]) -> tuple[str, ...]:
    older = [m for m in MODES if settings.get(f"pooling_mode_{_OLDER_MODE_NAMES.get(m, m)}")]
    given = settings.get("pooling_mode") or older
    modes = (given,) if isinstance(given, str) else tuple(given)
    if not modes or set(modes) - MODES.keys():
        raise ConfigError(f"its pooling is {given}, and must be among {', '.join(MODES)}")
    return modes


def _read_dense(folder: Folder, module: dict[str, Any]) -> Dense:
    settings = _settings_of(folder, module)
    if settings.get("use_residual"):
        raise ConfigError("a Dense module with use_residual is not implemented")
    stored = StoredTensors(*folder.weight_files(within=module["path"]))
    bias = stored.array("linear.bias") if settings.get("bias", True) else 0.0
    activation = _activation(settings.get("activation_function", "tanh"))
    return Dense(stored.array("linear.weight"), bias, activation)


def _activation(class_name: str) -> str:
    if (name := class_name.rpartition(".")[2].lower()) not in ACTIVATIONS:
        raise ConfigError(f"the activation {class_name} is not implemented")
    return name
