"""Has grammars made by a process of their own, which starts when the first is asked for."""

import collections
import contextlib
import hashlib
import json
import os
import signal
import socket
import subprocess
import threading
import time
from typing import NamedTuple

import msgspec

from nebulajax.engine.grammar_process import MAX_COMPILE_BYTES, MAX_COMPILE_S, Verdict
from nebulajax.errors import EngineError, RequestError
from nebulajax.hardware.processes import child_environment, python_command
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.text.grammar import Form, Grammar

_AT_ONCE = 8
_REMEMBERED = 128


class _Compiler(NamedTuple):
    process: subprocess.Popen[bytes]
    requests: socket.socket  # Each descriptor that is sent over it gets a fork.


class Grammars:
    """Compiles grammars, and remembers the latest. Its methods are safe from any thread."""

    def __init__(self, model: Checkpoint) -> None:
        self._model = model
        self._is_closed = False
        self._lock = threading.Lock()
        self._free_compiles = threading.Semaphore(_AT_ONCE)
        self._compiler: _Compiler | None = None
        self._verdicts = collections.OrderedDict[bytes, Verdict]()  # Least recently used first.

    def make(self, form: Form) -> Grammar:
        """Raises `RequestError` if the form is invalid, or costs too much to compile."""
        try:
            encoded_form = json.dumps(vars(form), default=dict).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The schema is not a JSON object ({error}).", "schema") from None
        key = hashlib.sha256(encoded_form).digest()
        verdict = self._verdicts.get(key) or self._compile(encoded_form)
        with self._lock:
            self._verdicts[key] = verdict
            self._verdicts.move_to_end(key)
            if len(self._verdicts) > _REMEMBERED:
                self._verdicts.popitem(last=False)
        if verdict.error:
            raise RequestError(verdict.error, "schema")
        return Grammar(verdict.whole, verdict.answer_only)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._end()

    def _compile(self, encoded_form: bytes) -> Verdict:
        with (
            self._free_compiles,
            self._connect() as connection,
            connection.makefile("rb") as replies,
        ):
            began_s = time.monotonic()
            with contextlib.suppress(OSError, ValueError):  # It died.
                connection.sendall(encoded_form)
                connection.shutdown(socket.SHUT_WR)
                return Verdict(*json.load(replies))
        cause = f"nests or chains too deeply, or needs over {MAX_COMPILE_BYTES >> 20} MiB"
        if time.monotonic() - began_s >= MAX_COMPILE_S:
            cause += f" or {MAX_COMPILE_S} s"
        return Verdict(error=f"The schema or grammar {cause} to compile; simplify it.")

    def _connect(self) -> socket.socket:
        """A connection to a new fork of the compiling process, which is started if need be."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            try:
                if self._is_closed:
                    raise OSError("the engine was closed")
                if not self._compiler or self._compiler.process.poll() is not None:
                    self._end()
                    self._compiler = self._start()
                socket.send_fds(self._compiler.requests, [b"\0"], [theirs.fileno()])
            except OSError as error:
                ours.close()
                raise EngineError(f"Cannot compile grammars ({error}).") from None
        return ours

    def _start(self) -> _Compiler:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                python_command("nebulajax.engine.grammar_process", os.getpid(), theirs.fileno()),
                env=child_environment() | {"OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # Its panics would quote the grammar.
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        assert process.stdin
        with process.stdin:
            process.stdin.write(msgspec.msgpack.encode(self._model.vocabulary))
        return _Compiler(process, ours)

    def _end(self) -> None:
        if self._compiler:
            process, requests = self._compiler
            self._compiler = None
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            requests.close()
