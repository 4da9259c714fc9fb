"""llama.cpp's own converter and tokenizer vectors, from the source that `.ci/fetch-llama-cpp` gets.

As a program, this converts each `FOLDER:OUTPUT:TYPE[:OPTION...]` that it is given. The converter
knows only published tokenizers, so the files get none.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def source():
    import pytest

    if not (folder := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("export LLAMA_CPP_SOURCE=$(.ci/fetch-llama-cpp FOLDER)")
    return Path(folder)


def convert(jobs):
    """Each job is a folder, a file to write, its type, and any of the converter's switches."""
    paths = os.pathsep.join([str(source()), str(source() / "gguf-py")])
    arguments = [":".join(map(str, job)) for job in jobs]
    command = [sys.executable, "-P", __file__, *arguments]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)


def _convert_here(folder, output, kind, *switches):
    import conversion
    import gguf

    config = json.loads(Path(folder, "config.json").read_text())
    is_tower = Path(output).name.startswith("mmproj")
    text = {} if is_tower else config.get("text_config", {})
    (architecture,) = text.get("architectures") or config["architectures"]
    converter = conversion.get_model_class(architecture, mmproj=is_tower)
    file_type = gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]
    options = dict.fromkeys(switches, True)
    if not is_tower:
        converter.no_mtp = converter.supports_mtp_export and b"mtp.fc" not in _header(folder)
    model = converter(Path(folder), file_type, Path(output), **options)
    getattr(model, "impl", model).set_vocab = lambda: None
    model.write()


def _header(folder):
    with Path(folder, "model.safetensors").open("rb") as file:
        return file.read(int.from_bytes(file.read(8), "little"))


if __name__ == "__main__":
    for job in sys.argv[1:]:
        _convert_here(*job.split(":"))
