"""The setuptools step that compiles the kernels. Nothing imports it at run time."""

import importlib.util
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext


class BuildKernels(build_ext):
    """Adds XLA's headers. The extension is optional, so a missing compiler is only a warning."""

    def build_extension(self, ext: Extension) -> None:
        jaxlib = importlib.util.find_spec("jaxlib")
        assert jaxlib is not None and jaxlib.origin is not None, "jaxlib is a build requirement"
        headers = Path(jaxlib.origin).with_name("include")
        ext.extra_compile_args = [
            *("-std=c++17", "-O2", "-g0", "-pthread", "-ffp-contract=fast"),
            *("-fvisibility=hidden", "-Wno-psabi", "-isystem", str(headers)),
        ]
        ext.extra_link_args = ["-pthread"]
        super().build_extension(ext)
