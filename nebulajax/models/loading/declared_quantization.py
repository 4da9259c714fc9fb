"""Finds how a checkpoint says that it is quantized, in the form of `quantization_config`."""

from typing import Any

from nebulajax.errors import ConfigError
from nebulajax.models.loading.folder import Folder

Json = dict[str, Any]

_GPTQ_FILE = "quantize_config.json"
_AWQ_FILE = "quant_config.json"
_MODELOPT_FILE = "hf_quant_config.json"


def quantization_of(config: Json) -> Json | None:
    for part in (config, config.get("text_config") or {}):
        if settings := part.get("quantization_config") or part.get("compression_config"):
            is_modelopt = isinstance(settings, dict) and "quant_algo" in settings
            return _from_modelopt(settings) if is_modelopt else settings
    return None


def quantization_beside(folder: Folder) -> Json | None:
    """Older quantizers, and NVIDIA's, write a file of their own. It may outlive their weights."""
    folder.fetch(_GPTQ_FILE, _AWQ_FILE, _MODELOPT_FILE)
    if settings := folder.read_json(_MODELOPT_FILE, optional=True):
        return _from_modelopt(settings.get("quantization", settings))
    for name in (_GPTQ_FILE, _AWQ_FILE):
        if settings := folder.read_json(name, optional=True):
            return (
                _from_awq(settings) if "w_bit" in settings else {"quant_method": "gptq"} | settings
            )
    return None


def _from_awq(settings: Json) -> Json:
    sizes = {"bits": settings["w_bit"], "group_size": settings.get("q_group_size", 128)}
    return settings | sizes | {"quant_method": "awq"}


def _from_modelopt(settings: Any) -> Json | None:
    """With no algorithm, only its KV is quantized."""
    algorithm = settings.get("quant_algo") if isinstance(settings, dict) else settings
    if algorithm not in ("FP8", None):
        raise ConfigError(f"ModelOpt's {algorithm!s:.40} quantization is not implemented, only FP8")
    return {"quant_method": "fp8"} if algorithm else None
