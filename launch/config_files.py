"""Lets a config file hold a job's own flags and vLLM's names, beside the engine's options."""

import json
import logging
from typing import Any

from absl import flags

from launch import help as job_help
from nebulajax import ConfigError, vllm_names
from nebulajax.config import NAMED_CONFIGS, OPTION_TYPES, ConfigFile, check_name

_log = logging.getLogger("nebulajax")


def apply_config_file() -> None:
    """Sets the flags that the command line left out. `--config` then stands for the rest."""
    known = job_help.job_flags()
    source = known["config"].value if "config" in known else None
    if source is None or source in NAMED_CONFIGS:
        return
    file = ConfigFile.read(source)
    for_the_engine = {}
    try:
        for name, value in file.options.items():
            if name in (*OPTION_TYPES, "config") or name not in known.keys() | job_help.GROUPED:
                for_the_engine[name] = value
            elif name not in known:
                _log.warning("Ignoring %s in %s: it is for another job.", name, source)
            elif value is not None and not known[name].present:
                known[name].parse(_as_argument(known[name], value))
        options = vllm_names.translate(for_the_engine)
        for name in options:
            check_name(name, [*OPTION_TYPES, *known])
        known["config"].value = ConfigFile(file.path, options)
    except (ConfigError, flags.Error) as error:
        raise file.error(error) from None


def _as_argument(flag: flags.Flag, value: Any) -> str | list[str]:
    """As it would be typed."""
    if isinstance(value, list) and flag.name.endswith("_key"):
        return "\n".join(map(str, value))
    takes_several = isinstance(flag, flags.MultiFlag) or isinstance(flag.parser, flags.ListParser)
    if isinstance(value, list) and takes_several:
        return list(map(str, value))
    return value if isinstance(value, str) else json.dumps(value, default=str)
