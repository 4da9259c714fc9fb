import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import nebulajax
from nebulajax.programs.cache import CompileCounter


def test_the_compile_counter_sees_a_compile():
    counter, program = CompileCounter(), jax.jit(lambda x: x * 3 + 1)
    for _ in range(2):
        program(np.ones(7))
    assert counter.count == 1


def test_a_program_is_read_back_until_any_source_file_changes(tmp_path):
    package = shutil.copytree(Path(nebulajax.__file__).parent, tmp_path / "nebulajax")
    script = (
        "import jax, sys; from nebulajax.programs.cache import cached\n"
        "made = lambda: jax.jit(lambda: int(sys.argv[1])).lower().compile()\n"
        "print(cached('same facts', jax.devices(), made)())"
    )

    def answer(value):
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-c", script, value]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    assert [answer("1"), answer("2")] == ["1", "1"]
    with (package / "hardware/tuning.py").open("a") as file:
        file.write("# A change.\n")
    assert answer("3") == "3"
