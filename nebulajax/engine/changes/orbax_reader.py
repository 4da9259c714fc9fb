"""Rewrites an Orbax checkpoint as safetensors. It is a process, since Orbax starts JAX.

`python -m nebulajax.engine.changes.orbax_reader CHECKPOINT FOLDER`
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from nebulajax.engine.changes.arrays import write_arrays
from nebulajax.errors import one_line


def restore(checkpoint: Path) -> Any:
    """As NumPy's arrays, whatever devices it was saved from. Of a training state, its `params`."""

    def as_numpy(tree: Any) -> Any:
        if isinstance(tree, Mapping):
            return {key: as_numpy(value) for key, value in tree.items()}
        if isinstance(tree, list | tuple):
            return [as_numpy(value) for value in tree]
        return ocp.RestoreArgs(restore_type=np.ndarray)

    with ocp.PyTreeCheckpointer() as checkpointer:
        layout = checkpointer.metadata(checkpoint).item_metadata.tree
        tree = checkpointer.restore(checkpoint, restore_args=as_numpy(layout))
    return tree.get("params", tree)


if __name__ == "__main__":
    try:
        write_arrays(restore(Path(sys.argv[1])), Path(sys.argv[2]))
    except Exception as error:
        sys.exit(one_line(error))
