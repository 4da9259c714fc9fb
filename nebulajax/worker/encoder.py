"""The process of a tower or an embedding model, which keeps their long jobs away from any round.

`python -m nebulajax.worker.encoder PARENT_PID NICENESS SOCKET` is sent an `EncoderSetup`, and
answers None once it is loaded. It then answers each list of jobs with their results. In place of
any answer it may send an error, and end.
"""

import gc
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from nebulajax.errors import EngineError, NebulaError, one_line
from nebulajax.hardware.processes import exit_with_parent
from nebulajax.images.files import decode_image
from nebulajax.models.encoders.inputs import Tokens
from nebulajax.programs.encoding import EncoderPrograms
from nebulajax.protocol.encoding import EncoderSetup, ImageJob, TextJob, TextModel, TowerModel
from nebulajax.text import transformers_import


def open_encoder(setup: EncoderSetup) -> Callable[[list[Any]], list[Any]]:
    """Loads the model, and returns the function that does its jobs."""
    model = setup.model
    programs = EncoderPrograms(setup)
    if isinstance(model, TowerModel):
        return lambda jobs: [_see(model, programs, job) for job in jobs]
    for size in programs.usual_sizes:
        _embed(model, programs, [TextJob([0] * (size // 4))] * 4)
    return lambda jobs: _embed(model, programs, jobs)


def _see(model: TowerModel, programs: EncoderPrograms, job: ImageJob) -> list[bytes]:
    runs = list(programs.run(model.vision.patches(decode_image(job.content))))
    if [len(vectors) for vectors in runs] != job.run_tokens:
        raise EngineError("The image processor made other patches than its settings imply.")
    return [vectors.astype(model.vector_dtype).tobytes() for vectors in runs]


def _embed(model: TextModel, programs: EncoderPrograms, jobs: list[TextJob]) -> list[np.ndarray]:
    return list(map(model.pooling, programs.run([_tokens_of(model, job) for job in jobs])))


def _tokens_of(model: TextModel, job: TextJob) -> Tokens:
    ids = np.array(job.ids, np.int32)
    types = np.array(job.types, np.int32) if job.types else np.zeros_like(ids)
    positions = np.arange(len(ids), dtype=np.int32)
    if model.spec and model.spec.padding_id is not None:
        is_text = ids != model.spec.padding_id
        positions = np.cumsum(is_text, dtype=np.int32) * is_text + model.spec.padding_id
    return Tokens(ids, types, positions)


def main(parent_pid: int, niceness: int, descriptor: int) -> None:
    os.nice(niceness)
    exit_with_parent(parent_pid)
    transformers_import.hides_torch = True
    connection = Connection(descriptor)
    try:
        encode = open_encoder(connection.recv())
        gc.freeze()
        connection.send(None)
        while True:
            connection.send(encode(connection.recv()))
    except (EOFError, ConnectionError):
        pass
    except NebulaError as error:
        connection.send(error)
    except Exception as error:
        traceback.print_exception(error)
        connection.send(EngineError(f"{type(error).__name__}: {one_line(error)}"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
