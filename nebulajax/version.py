"""Tells one version of the code from another, for people, for caches and between hosts."""

import functools
import hashlib
import importlib.metadata
from pathlib import Path

# Not the compiled kernels, which differ from host to host for the same source.
_SUFFIXES = (".py", ".cc", ".h", ".inc", ".json", ".typed", ".html", ".css", ".js")


def package_version() -> str:
    return importlib.metadata.version("nebulajax")


@functools.cache
def source_digest() -> str:
    return digest_package(Path(__file__).parent)


def digest_package(package: Path) -> str:
    """Of the name and the content of every file in the package."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("[!.]*")):
        if path.suffix in _SUFFIXES:
            content = path.read_bytes()
            digest.update(f"{path.relative_to(package)} {len(content)}\n".encode() + content)
    return digest.hexdigest()
