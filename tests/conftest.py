import importlib.metadata
import os

os.environ["JAX_PLATFORMS"] = "cpu"
# Compiling is most of the tests' time. These hasten code generation, after XLA's own passes.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0"
    + " --xla_cpu_use_fusion_emitters=false"
    * importlib.metadata.version("jaxlib").startswith("0.10."),
)
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_NUM_THREADS"] = "1"  # PyTorch's threads spin while another test has their core.

import gc

import hypothesis
import pytest

from tests.support import hf

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Or the garbage collector would walk all of PyTorch and JAX again and again."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Workers share one cache within a run, and leave the user's alone."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(shared / "xla")


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A small random Qwen3, whose vocabulary is padded beyond its tokenizer's."""
    return hf.save(hf.random_model("qwen3"), tmp_path_factory.mktemp("qwen"))
