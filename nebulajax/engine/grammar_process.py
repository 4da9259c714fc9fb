"""Makes grammars where a crash or a long wait harms nobody: each in a fork of this process.

`python -m nebulajax.engine.grammar_process PARENT_PID SOCKET` reads a `Vocabulary` from standard
input. Each descriptor that then comes over the socket is a connection, which brings one `Form` and
takes back one `Verdict`.
"""

import contextlib
import json
import os
import resource
import signal
import socket
import sys
import threading
from typing import NamedTuple

import llguidance
import msgspec
import psutil

from nebulajax.errors import RequestError
from nebulajax.text.grammar import TRIAL_STACK_BYTES, Form, Vocabulary, make_grammar

MAX_COMPILE_S = 3  # Of the processor, so that a busy machine refuses nothing more.
MAX_COMPILE_BYTES = 512 << 20

_LONGEST_LIFE_S = 120
_NICENESS = 7  # As the server's workers.


class Verdict(NamedTuple):
    whole: str = ""  # These two are as in `Grammar`.
    answer_only: str = ""
    error: str = ""


def _confine() -> None:
    """The signals' default actions end it, even inside native code."""
    signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_S)
    signal.alarm(_LONGEST_LIFE_S)
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most = psutil.Process().memory_info().vms + MAX_COMPILE_BYTES
    with contextlib.suppress(ValueError):  # It is lower already, or this is macOS.
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    threading.stack_size(TRIAL_STACK_BYTES)


def _answer(connection: socket.socket, tokens: llguidance.LLTokenizer | None) -> None:
    try:
        verdict = Verdict(*make_grammar(Form(**json.load(connection.makefile("rb"))), tokens))
    except RequestError as error:
        verdict = Verdict(error=str(error))
    connection.sendall(json.dumps(verdict).encode())


def main(parent_pid: int, descriptor: int) -> None:
    tokens = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Vocabulary).load()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the forks.
    requests = socket.socket(fileno=descriptor)
    requests.settimeout(0.25)
    while os.getppid() == parent_pid:
        try:
            _, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
        except TimeoutError:
            continue
        if not descriptors:
            break
        with socket.socket(fileno=descriptors[0]) as connection:
            if not os.fork():
                try:
                    connection.setblocking(True)
                    _confine()
                    thread = threading.Thread(target=_answer, args=(connection, tokens))
                    thread.start()
                    thread.join()
                finally:
                    os._exit(0)


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # It leads a group, with its forks.
