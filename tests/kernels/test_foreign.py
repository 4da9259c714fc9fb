"""The kernels for processors that this machine may not be."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from nebulajax.kernels import cpu

FLAGS = ["-std=c++17", "-O1", "-pthread", "-ffp-contract=fast", "-Wno-psabi"]


def largest_error(folder, compiler, emulator=()):
    source, program = Path(__file__).with_name("foreign.cc"), folder / "check"
    include = f"-I{Path(cpu.__file__).parent}"
    subprocess.run([*compiler, *FLAGS, include, source, "-o", program], check=True)
    return float(subprocess.check_output([*emulator, program]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
@pytest.mark.slow
def test_the_avx512_source_with_its_vectors_split(tmp_path):
    assert 0 < largest_error(tmp_path, ["c++", "-DSET=avx512", "-DEMULATE_AVX512"]) < 2e-5


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_neon_under_an_emulator(tmp_path):
    compiler = ["aarch64-linux-gnu-g++", "-static", "-DSET=baseline"]
    assert 0 < largest_error(tmp_path, compiler, ["qemu-aarch64"]) < 2e-5
