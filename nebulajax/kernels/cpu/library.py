"""Finds the compiled kernels."""

import importlib.machinery
import importlib.metadata
from pathlib import Path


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
