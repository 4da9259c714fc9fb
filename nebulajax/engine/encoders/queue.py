"""Batches the jobs for one encoder, and keeps its process running for as long as there are any."""

import collections
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from nebulajax.engine.encoders.process import DiedError, EncoderProcess
from nebulajax.errors import EngineError, NebulaError
from nebulajax.hardware.tuning import tuning_for
from nebulajax.planning.encoders import EncoderPlan
from nebulajax.protocol.encoding import TowerModel

_log = logging.getLogger(__name__)

_CLOSED = "The engine was closed; start a new one."


class _Item(NamedTuple):
    job: Any  # With None, it only has the process started.
    tokens: int
    done: Future[Any]


class EncoderQueue:
    """Calls take turns, so a query waits for one pass of a large call at most.

    Its methods are safe from any thread. The process starts with the first job, and after a death.
    """

    def __init__(self, plan: EncoderPlan) -> None:
        self.name = plan.name
        self.waiting_tokens = 0
        self.plan = plan
        is_tower = isinstance(plan.setup.model, TowerModel)  # It takes an image at a time.
        self._pass_tokens = 1 if is_tower else tuning_for(plan.setup.card.platform).encoder_tokens
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._calls = collections.deque[collections.deque[_Item]]()
        self._rests: list[Future[None]] = []
        self._is_closed = False
        self._process: EncoderProcess | None = None
        self._counts = {"jobs": 0, "tokens": 0, "restarts": 0}
        self._thread = threading.Thread(target=self._run, name="nebulajax-encoder", daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Any], sizes: Sequence[int]) -> list[Future[Any]]:
        """A future for each job, which may be cancelled. `sizes` are in tokens."""
        if os.getpid() != self._pid:
            raise EngineError("An LLM cannot be used after a fork; create one in this process.")
        items = [_Item(job, size, Future()) for job, size in zip(jobs, sizes, strict=True)]
        with self._changed:
            if self._is_closed:
                raise EngineError(_CLOSED)
            if items:
                self._calls.append(collections.deque(items))
                self.waiting_tokens += sum(sizes)
                self._changed.notify()
        return [item.done for item in items]

    def start(self) -> Future[None]:
        (started,) = self.submit([None], [self._pass_tokens])
        return started

    def rest(self) -> Future[None]:
        """Ends the process, once it has no more jobs."""
        done: Future[None] = Future()
        with self._changed:
            self._rests.append(done)
            self._changed.notify()
        return done

    def stats(self) -> dict[str, Any]:
        process = self._process
        pid = process.pid if process and process.is_alive else None
        return {"name": self.name, "pid": pid, "waiting_tokens": self.waiting_tokens} | self._counts

    def close(self) -> None:
        """Fails every unfinished job."""
        if os.getpid() != self._pid:
            return
        with self._changed:
            self._is_closed = True
            self._changed.notify()
            if process := self._process:
                process.kill()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._rests or self._is_closed)
                if not self._calls:
                    self._end_process()
                    while self._rests:
                        self._rests.pop().set_result(None)
                    if self._is_closed:
                        return
                batch = self._take_batch()
            if batch:
                self._answer(batch, may_retry=True)

    def _take_batch(self) -> list[_Item]:
        batch: list[_Item] = []
        tokens = 0
        while self._calls:
            call = self._calls[0]
            if batch and tokens + call[0].tokens > self._pass_tokens:
                break
            item = call.popleft()
            self._calls.rotate(-1)
            if not call:
                self._calls.pop()
            self.waiting_tokens -= item.tokens
            if item.done.set_running_or_notify_cancel():
                batch.append(item)
                tokens += item.tokens
        return batch

    def _answer(self, batch: list[_Item], *, may_retry: bool) -> None:
        """After a death each job gets one more try, alone, so that only the guilty one fails."""
        try:
            process = self._started()
            jobs = [item.job for item in batch if item.job is not None]
            results = process.ask(jobs) if jobs else [None]
        except (NebulaError, OSError) as error:
            self._end_process()
            if may_retry and isinstance(error, DiedError) and not self._is_closed:
                _log.error("%s It starts again.", error)
                self._counts["restarts"] += 1
                for item in batch:
                    self._answer([item], may_retry=False)
                return
            failure = EngineError(_CLOSED if self._is_closed else str(error))
            for item in batch:
                item.done.set_exception(failure)
            return
        self._counts["jobs"] += len(jobs)
        self._counts["tokens"] += sum(item.tokens for item in batch) if jobs else 0
        for item, result in zip(batch, results, strict=True):
            item.done.set_result(result)

    def _started(self) -> EncoderProcess:
        if self._process:
            return self._process
        with self._changed:
            if self._is_closed:
                raise EngineError(_CLOSED)
            self._process = EncoderProcess(self.plan)
        self._process.ask(self.plan.setup)
        return self._process

    def _end_process(self) -> None:
        if process := self._process:
            self._process = None
            process.close()
