"""Where a job's log goes: plain lines for a person, and stamped ones for a server's operator."""

import contextlib
import datetime
import json
import logging
import logging.handlers
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TextIO

LEVELS = ("debug", "info", "warning", "error")
FORMATS = ("text", "json")

_OURS = logging.getLogger("nebulajax")
_LAST_LINES_S = 1


def hold() -> Callable[[], None]:
    """Keeps our lines back until the flags have said where they go. The result lets them out."""
    held = logging.handlers.BufferingHandler(sys.maxsize)
    _OURS.addHandler(held)
    _OURS.propagate = False

    def release() -> None:
        _OURS.removeHandler(held)
        _OURS.propagate = True
        for record in held.buffer:
            if _OURS.isEnabledFor(record.levelno):
                _OURS.handle(record)

    return release


@contextlib.contextmanager
def plain() -> Iterator[None]:
    logging.basicConfig(format="%(message)s", level=logging.WARNING, force=True)
    _OURS.setLevel(logging.INFO)
    yield


@contextlib.contextmanager
def stamped(level: str, form: str) -> Iterator[None]:
    """Only our own lines go below a warning, since a library's might quote a request."""
    with contextlib.ExitStack() as stack:
        stream: TextIO = sys.stderr
        if form == "json" or not stream.isatty():  # A terminal keeps its progress bars.
            stream = stack.enter_context(_logging_stderr())
        handler = logging.StreamHandler(stream)
        handler.setFormatter(_JsonLines() if form == "json" else _StampedLines())
        number = logging.getLevelNamesMapping()[level.upper()]
        logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING), force=True)
        _OURS.setLevel(number)
        try:
            yield
        except Exception:
            _OURS.exception("It stopped on an internal error.")
            sys.exit(1)


@contextlib.contextmanager
def _logging_stderr() -> Iterator[TextIO]:
    """Logs whatever libraries and workers write to standard error. Gives the true one."""
    true_stderr = os.fdopen(os.dup(2), "w", errors="backslashreplace")
    reading, writing = os.pipe()
    os.dup2(writing, 2)
    os.close(writing)

    def forward() -> None:
        with os.fdopen(reading, errors="replace") as lines:
            for line in filter(str.strip, lines):
                logging.getLogger("stderr").warning("%s", line.rstrip())

    thread = threading.Thread(target=forward, daemon=True)
    thread.start()
    try:
        yield true_stderr
    finally:
        sys.stderr.flush()
        os.dup2(true_stderr.fileno(), 2)
        thread.join(_LAST_LINES_S)


def _time_of(record: logging.LogRecord) -> str:
    moment = datetime.datetime.fromtimestamp(record.created).astimezone()
    return moment.isoformat(timespec="milliseconds")


class _StampedLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stamp = f"{_time_of(record)} {record.levelname:<7} "
        return "\n".join(stamp + line for line in super().format(record).splitlines() or [""])


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _time_of(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": super().format(record),
        }
        return json.dumps(line | getattr(record, "fields", {}))
