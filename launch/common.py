"""What the entry points share: the engine's flags, logging, and errors without a traceback."""

import json
import logging
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from absl import app, flags

from nebulajax import NebulaError
from nebulajax.config import NAMED_CONFIGS, OPTION_TYPES, describe_option


def define_engine_flags() -> Callable[[], dict[str, Any]]:
    """Defines a flag for each of `LLM`'s keywords, and returns a function that reads them."""
    helps = {"config": f"{', '.join(NAMED_CONFIGS)}, or a JSON or TOML file"}
    helps |= {name: describe_option(name) for name in OPTION_TYPES}
    # Filed under the entry point, so that --help lists them.
    holders = [
        flags.DEFINE_string(n, None, text, module_name=sys.argv[0]) for n, text in helps.items()
    ]
    return lambda: {holder.name: holder.value for holder in holders if holder.value is not None}


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, ensure_ascii=False))


def run(main: Callable[[], None]) -> NoReturn:
    def guarded(arguments: list[str]) -> None:
        if len(arguments) > 1:
            raise app.UsageError(f"Unexpected argument {arguments[1]!r}; write --name=value.")
        logging.basicConfig(format="%(message)s", level=logging.WARNING, force=True)
        logging.getLogger("nebulajax").setLevel(logging.INFO)
        try:
            main()
        except NebulaError as error:
            sys.exit(f"Error: {error}")
        except KeyboardInterrupt:
            sys.exit(130)

    app.run(guarded)
    raise AssertionError("app.run exits")
