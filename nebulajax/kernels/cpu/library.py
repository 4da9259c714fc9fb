"""Finds the compiled kernels, and asks them what this processor can do. It needs no JAX."""

import ctypes
import enum
import functools
import importlib.machinery
import importlib.metadata
import itertools
from pathlib import Path

from nebulajax.errors import ConfigError

_INTERFACE_VERSION = 3  # As in `handlers.cc`.


class Dots(enum.IntFlag):
    """As in `problems.h`."""

    BYTES = 1
    PAIRS = 2
    TILES = 4


class InstructionSet(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), *((e, ctypes.c_int) for e in ("dots", "lanes", "panel")))


@functools.cache
def instruction_sets() -> list[InstructionSet]:
    """Those that this processor runs, fastest first."""
    if not (path := find_library()):
        return []
    library = ctypes.CDLL(str(path))
    version = getattr(library, "NebulaInterfaceVersion", None)
    if version is None or version() != _INTERFACE_VERSION:
        raise ConfigError(f"{path} was built from older source; install nebulajax again.")
    nth = library.NebulaInstructionSet
    nth.restype = ctypes.POINTER(InstructionSet)
    return [each.contents for each in itertools.takewhile(bool, map(nth, itertools.count()))]


def find_library() -> Path | None:
    """None if the package was installed with no compiler."""
    # Run from a checkout, Python imports the checkout, though the kernels were built on install.
    installed = importlib.metadata.distributions(name="nebulajax")
    folders = [
        Path(__file__).parent,
        *(Path(str(each.locate_file("nebulajax/kernels/cpu"))) for each in installed),
    ]
    for folder in folders:
        for suffix in importlib.machinery.EXTENSION_SUFFIXES:
            if (path := folder / f"_kernels{suffix}").exists():
                return path
    return None
