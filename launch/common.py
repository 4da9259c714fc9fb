"""What the entry points share: the engine's flags, logging, and errors without a traceback."""

import gc
import io
import json
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn

from absl import app, flags

from launch import help as job_help
from launch import logs
from launch.arguments import normalize
from launch.config_files import apply_config_file
from nebulajax import ConfigError, NebulaError
from nebulajax.config import NAMED_CONFIGS, OPTION_TYPES, Config, describe_option, is_switch
from nebulajax.hardware.discovery import Machine
from nebulajax.text import transformers_import

ALL_OPTIONS = ("config", *OPTION_TYPES)

_WITHOUT_SEED = tuple(name for name in ALL_OPTIONS if name != "seed")
_OPEN_FILES = 1 << 16


def define_engine_flags(
    names: Collection[str] = _WITHOUT_SEED,
) -> Callable[[], dict[str, Any]]:
    """Defines a flag for each of `LLM`'s keywords, and returns a function that reads them.

    Most jobs have a `seed` of their own.
    """
    helps = {"config": f"a JSON or TOML file of flags, or one of {', '.join(NAMED_CONFIGS)}"}
    helps |= {name: describe_option(name) for name in OPTION_TYPES}
    # Filed under the entry point, so that --help lists them.
    holders = [
        (flags.DEFINE_bool if is_switch(name) else flags.DEFINE_string)(
            name, None, text, module_name=sys.argv[0]
        )
        for name, text in helps.items()
        if name in names
    ]
    return lambda: {holder.name: holder.value for holder in holders if holder.value is not None}


def resolve_flags(options: Mapping[str, Any]) -> tuple[Config, Machine]:
    """What the engine's flags come to, for a job that looks at its config before it starts."""
    from nebulajax.engine.autoconfig import resolve_config  # Some jobs never load the engine.

    overrides = dict(options)
    return resolve_config(overrides.pop("config", None), overrides)


def keys_of(flag: flags.FlagHolder[Any]) -> list[str]:
    """Or else those in the environment, where each has a line."""
    given = flag.value
    if given is None:
        given = os.environ.get(f"NEBULAJAX_{flag.name.upper()}")
    if given is None:  # Or a server that vLLM kept closed would stand open.
        given = os.environ.get(f"VLLM_{flag.name.upper()}", "").strip() or None
    if given is None:
        return []
    keys = [key.strip() for key in given.strip("\r\n").split("\n")]
    if not all(keys):  # Often a variable that was never set.
        raise ConfigError(f"The {flag.name} is empty; give one, or leave it out.")
    return list(dict.fromkeys(keys))


def print_table(columns: Mapping[str, Mapping[str, Any]]) -> None:
    """Each column's figures, nested ones by their path."""

    def cells(figures: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
        for name, value in figures.items():
            if isinstance(value, Mapping):
                yield from cells(value, f"{prefix}{name}.")
            elif isinstance(value, bool):
                yield f"{prefix}{name}", str(value)
            elif isinstance(value, float):
                yield f"{prefix}{name}", f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
            elif value is not None:
                yield f"{prefix}{name}", f"{value:,}" if isinstance(value, int) else str(value)

    flat = {title: dict(cells(figures)) for title, figures in columns.items()}
    width = 2 + max(len(text) for title in flat for text in [title, *flat[title].values()])
    names = dict.fromkeys(name for column in flat.values() for name in column)
    left = max([32, *map(len, names)])
    print(" " * left + "".join(title.rjust(width) for title in flat))
    for name in names:
        print(
            name.ljust(left) + "".join(each.get(name, "-").rjust(width) for each in flat.values())
        )


def output_path(name: str | None) -> Path | None:
    """Checked before the work, so that a result is never lost for want of a folder."""
    path = Path(name).expanduser() if name else None
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ConfigError(f"Cannot write {name}; name a file in a folder that exists.")
    return path


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, ensure_ascii=False))


def _allow_many_connections() -> None:
    """The usual limit of 1,024 would fail them before a full queue could refuse them."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def run(
    main: Callable[[], None],
    *,
    most_used: str = "",
    log: Callable[[], AbstractContextManager[None]] = logs.plain,
) -> NoReturn:
    """`most_used` names the flags that `--help` lists first."""
    if job_help.is_asked_for(sys.argv[1:]):
        print(job_help.text(main.__globals__["__doc__"], most_used.split()))
        sys.exit(0)
    release_log = logs.hold()

    def logged_main(_: object) -> None:
        _prepare_process()
        with log():
            release_log()
            try:
                main()
            except NebulaError as error:
                logging.getLogger("nebulajax").error("Error: %s", error)
                sys.exit(1)
            except KeyboardInterrupt:
                sys.exit(130)
            except BrokenPipeError:  # As when `head` has read enough.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                sys.exit(128 + signal.SIGPIPE)

    app.run(logged_main, flags_parser=_parse_flags)
    raise AssertionError("app.run exits")


def _parse_flags(arguments: list[str]) -> None:
    try:
        _, *unexpected = flags.FLAGS([arguments[0], *normalize(arguments[1:])])
        if unexpected:
            raise flags.Error(f"Unexpected argument {unexpected[0]!r}; write --name=value")
        apply_config_file()
    except flags.Error as error:
        sys.exit(f"Error: {str(error).rstrip('.')}. --help lists the flags.")
    except NebulaError as error:
        sys.exit(f"Error: {error}")


def _prepare_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # An answer may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    # At the default of 700, collecting costs as much as scheduling thousands of requests.
    gc.set_threshold(100_000)
    transformers_import.hides_torch = True
    _allow_many_connections()
