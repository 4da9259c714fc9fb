"""Tells the user what a run has kept from an earlier one, and how to go on if it is stopped."""

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from nebulajax.batch.results import is_a_stream

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def telling_how_to_resume(path: Path | None, *, kept: int, total: int) -> Iterator[None]:
    """`path` is the file of results, and `kept` counts those that it had."""
    if kept:
        _log.warning("Kept %d of %d results in %s; %d are left.", kept, total, path, total - kept)
    earlier_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if path and not is_a_stream(path):
            with path.open("rb") as results:
                done = sum(1 for line in results if line.strip())
            message = "Stopped with %d of %d results in %s. Run the same command to resume."
            _log.warning(message, done, total, path)
        else:
            _log.warning("Stopped. Only a run with a file as its output can be resumed.")
        raise
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
