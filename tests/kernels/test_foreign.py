"""The kernels for processors that this machine may not be."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from nebulajax.kernels import cpu
from tests.support.kernels import NATIVE_NAMES

FLAGS = ["-std=c++17", "-O1", "-pthread", "-ffp-contract=fast", "-Wno-psabi"]


def build(folder, compiler, name="foreign.cc"):
    source, program = Path(__file__).with_name(name), folder / "check"
    include = f"-I{Path(cpu.__file__).parent}"
    subprocess.run([compiler[0], *FLAGS, *compiler[1:], include, source, "-o", program], check=True)
    return program


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
@pytest.mark.skipif("avx512" in NATIVE_NAMES, reason="the other tests run it natively")
@pytest.mark.slow
def test_the_avx512_source_with_its_vectors_split(tmp_path):
    program = build(tmp_path, ["c++", "-DSET=avx512", "-DEMULATE_AVX512", "-O0"])
    assert 0 < float(subprocess.check_output([program])) < 2e-5


@pytest.mark.skipif("avx512_vnni" not in NATIVE_NAMES, reason="the rest must run natively")
@pytest.mark.slow
def test_amx_with_its_instructions_emulated_where_they_are_missing(tmp_path):
    program = build(tmp_path, ["c++", "-DSET=avx512", "-DTILES"])
    assert 0 < float(subprocess.check_output([program])) < 2e-5


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
@pytest.mark.slow
def test_neon_under_an_emulator(tmp_path):
    program = build(tmp_path, ["aarch64-linux-gnu-g++", "-static", "-DSET=baseline"])
    for processor, sets in [("max", ["neon_bf16", "neon_dotprod"]), ("cortex-a72", [])]:
        printed = subprocess.check_output(["qemu-aarch64", "-cpu", processor, program], text=True)
        *found, error = printed.split()
        assert found == [*sets, "baseline"] and 0 < float(error) < 2e-5


@pytest.mark.slow
def test_any_number_of_threads_gives_the_same_bits(tmp_path):
    program = build(tmp_path, ["c++", "-O0"], "threads.cc")
    assert int(subprocess.check_output([program])) == 0
