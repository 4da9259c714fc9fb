"""All that decides a run's answers. Each result records it, so that no other run resumes the file.

A draft, a mode or a machine may change between runs, since they change no answer.
"""

import json
from collections.abc import Mapping
from typing import Any

from nebulajax.config import Config
from nebulajax.models.loading.fingerprints import digest_of
from nebulajax.models.loading.lora import adapter_digest
from nebulajax.planning.target import open_target, with_request_defaults

Json = dict[str, Any]

_OPTIONS = ("load_format", "hf_overrides", "quantization", "dtype", "kv_cache_dtype", "seed")
_DIGESTS = {
    "weights": "other weights",
    "adapters": "other adapters",
    "config": "another config.json",
    "tokenizer": "another tokenizer",
    "chat_template": "another chat_template",
}


class RunSettings:
    def __init__(self, config: Config, **more: Any) -> None:
        """`more` are the command's own. The model is opened, but its weights are not loaded."""
        target = with_request_defaults(config, open_target(config))
        tokenizer = target.tokenizer
        self.seed = config.seed
        self._max_model_len = config.max_model_len
        self._settings: Json = {
            "model": config.pinned_model,
            **{name: getattr(config, name) for name in _OPTIONS},
            "weights": target.weights.files_digest,
            "config": digest_of(json.dumps(target.config, sort_keys=True)),
            "tokenizer": target.text_fingerprint,
            "chat_template": digest_of(tokenizer.loaded.chat_template),
            "default_chat_template_kwargs": config.default_chat_template_kwargs,
            "generation_config": dict(target.sampling_defaults),
            **more,
        }
        # These are recorded only where they are set, as earlier results lack them.
        defaults = Config(model=config.model)
        for name in ("weight_dtype", "logprobs_mode", "mmproj", "mm_processor_kwargs"):
            if getattr(config, name) != getattr(defaults, name):
                self._settings[name] = getattr(config, name)
        adapters = {"": config.adapter, **(config.lora_modules or {})}
        if digests := {name: adapter_digest(path) for name, path in adapters.items() if path}:
            self._settings["adapters"] = digests
        spec = target.weights.spec
        if spec.for_context(config.max_model_len) != spec.for_context(None):  # As with LongRoPE.
            self._settings["max_model_len"] = config.max_model_len

    def to_record(self, *, filled_the_context: bool) -> Json:
        """The context matters only to an answer that it ended, so it can be raised for the rest."""
        settings = {name: value for name, value in self._settings.items() if value is not None}
        return settings | ({"max_model_len": self._max_model_len} if filled_the_context else {})

    def difference_from(self, stored: Mapping[str, Any] | None) -> str | None:
        """Names the first setting that differs. Earlier releases stored none."""
        if stored is None:
            return None
        current = self.to_record(filled_the_context="max_model_len" in stored)
        differing = [
            name for name in {**current, **stored} if stored.get(name) != current.get(name)
        ]
        if not {"weights", "config"} & set(differing):  # Then it is only another name.
            differing = [name for name in differing if name != "model"]
        if not differing:
            return None
        name = differing[0]
        if name in _DIGESTS:
            return f"results from {_DIGESTS[name]} than {current['model']} has now"
        return f"results with {name}={stored.get(name)!s:.200}, not {current.get(name)!s:.200}"
