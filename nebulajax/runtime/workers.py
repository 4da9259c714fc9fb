"""Starts the worker processes, talks to them without ever blocking, and ends them."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
from collections.abc import Iterator

import msgspec
import tqdm

from nebulajax.errors import EngineError
from nebulajax.framing import Unframer, frame
from nebulajax.kv.host import create_store
from nebulajax.protocol import Event, Failed, Progress, Ready
from nebulajax.runtime.devices import python_command
from nebulajax.runtime.plan import Plan, WorkerPlan

_READ_BYTES = 1 << 18


class WorkerProcess:
    def __init__(self, plan: WorkerPlan, stores: list[int]) -> None:
        self.role = plan.role
        self.state = "starting"
        self.socket, theirs = socket.socketpair()
        socket.send_fds(self.socket, [b"\0"], stores)
        with theirs:
            self.process = subprocess.Popen(
                [*python_command("nebulajax.worker"), str(theirs.fileno()), str(os.getpid())],
                env=plan.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the front end to act on.
            )
        if plan.cores:
            os.sched_setaffinity(self.process.pid, plan.cores)
        self.socket.setblocking(False)
        self.unsent = bytearray()
        self._unframer: Unframer[Event] = Unframer(Event)

    def flush(self) -> None:
        # A broken connection is reported by `receive`, after the worker's last words.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            del self.unsent[: self.socket.send(self.unsent)]

    def receive(self) -> Iterator[Event]:
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            raise self._died(self._cause_of_death())
        for event in self._unframer.feed(data):
            if isinstance(event, Failed):
                raise self._died(f"failed with {event.reason}")
            yield event

    def _cause_of_death(self) -> str:
        self.process.kill()  # It closed its socket, so it is ending anyway.
        code = self.process.wait()
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL), perhaps for lack of memory"
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    def _died(self, cause: str) -> EngineError:
        self.state = "dead"
        return EngineError(
            f"The {self.role.replace('both', 'co-located')} worker (pid {self.process.pid}) "
            f"{cause}. The engine has stopped; start a new one."
        )


class Workers:
    """All the workers of one engine. Any one's death raises `EngineError` from `poll`."""

    def __init__(self, plan: Plan) -> None:
        self.processes: list[WorkerProcess] = []
        self._selector = selectors.DefaultSelector()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        try:
            self._spawn(plan)
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def send(self, index: int, message: msgspec.Struct) -> None:
        """Queues `message` for the next `flush`."""
        self.processes[index].unsent += frame(message)

    def flush(self) -> None:
        for worker in self.processes:
            if worker.unsent:
                worker.flush()
                wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if worker.unsent else 0)
                self._selector.modify(worker.socket, wanted, worker)

    def poll(self, timeout_s: float | None = None) -> list[tuple[WorkerProcess, Event]]:
        """Waits for events, for `wake`, or until the timeout."""
        self.flush()
        events: list[tuple[WorkerProcess, Event]] = []
        for key, _ in self._selector.select(timeout_s):
            if key.data is None:
                self._bell.recv(_READ_BYTES)
            else:
                events += ((key.data, event) for event in key.data.receive())
        return events

    def wake(self) -> None:
        """Safe from any thread."""
        with contextlib.suppress(OSError):  # It is ringing already, or closed.
            self._ringer.send(b"\0")

    def close(self) -> None:
        """Workers keep nothing that outlives them, so they need no time to tidy up."""
        for worker in self.processes:
            worker.process.kill()
        for worker in self.processes:
            worker.process.wait()
            worker.socket.close()
            if worker.state != "dead":
                worker.state = "stopped"
        for resource in (self._selector, self._bell, self._ringer):
            resource.close()

    def _spawn(self, plan: Plan) -> None:
        with contextlib.ExitStack() as ours:  # The workers' descriptors keep the stores alive.
            stores = {}
            for role, token_bytes in plan.token_bytes.items():
                stores[role] = create_store(plan.settings.host_pages[role], token_bytes)
                ours.callback(os.close, stores[role])
            for index, each in enumerate(plan.workers):
                worker = WorkerProcess(each, [stores[setup.role] for setup in each.start.setups])
                self.processes.append(worker)
                self._selector.register(worker.socket, selectors.EVENT_READ, worker)
                self.send(index, each.start)

    def _wait_until_ready(self) -> None:
        progress = dict.fromkeys(self.processes, Progress("starting", 0.0))
        form = "Starting workers: {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
        with tqdm.tqdm(total=len(progress), bar_format=form, mininterval=0.5, miniters=0) as bar:
            while any(worker.state != "ready" for worker in self.processes):
                for worker, event in self.poll():
                    if isinstance(event, Ready):
                        worker.state, event = "ready", Progress("ready", 1.0)
                    assert isinstance(event, Progress)
                    progress[worker] = event
                doing = dict.fromkeys(f"{w.role} {p.activity}" for w, p in progress.items())
                bar.set_postfix_str(", ".join(doing), refresh=False)
                bar.n = sum(each.fraction for each in progress.values())
                bar.update(0)
