"""Text files as people save them, and the package's own."""

import hashlib
from pathlib import Path


def decode_text(raw: bytes) -> str:
    """UTF-8, with or without a byte-order mark, or UTF-16 with one."""
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def source_digest() -> str:
    """Of the code that decides what a worker computes, and what its messages mean."""
    package, digest = Path(__file__).parent, hashlib.sha256()
    folders = ("kernels", "kv", "models", "worker")
    sources = [path for name in folders for path in (package / name).rglob("*.py")]
    for path in sorted([*sources, package / "protocol.py", package / "params.py"]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
