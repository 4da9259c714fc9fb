"""Workers start, end and die without a hang, and leave nothing behind."""

import asyncio
import concurrent.futures
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from nebulajax import EngineError, caches
from nebulajax.planning.plan import Planner
from tests.support import engines
from tests.support.engines import eventually, greedy, token_ids

# No main guard, on purpose.
SCRIPT = """
import signal, sys
from nebulajax import LLM, SamplingParams
sys.modules["torch"] = None  # As for a user who has none.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
print("once", flush=True)
llm = LLM(sys.argv[1], **{options})
(result,) = llm.generate("Hi", SamplingParams(max_tokens=5, ignore_eos=True))
print(len(result.outputs[0].token_ids), flush=True)
assert not {{"jax", "nebulajax.sim", "nebulajax.tools"}} & sys.modules.keys()
while sys.argv[2:]:
    llm.generate("Hi", SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False)
"""


@pytest.fixture
def script(tmp_path, qwen):
    (tmp_path / "script.py").write_text(SCRIPT.format(options=engines.SMALL))
    started = []

    def start(*arguments, **environment):
        command = [sys.executable, tmp_path / "script.py", qwen, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(psutil.Popen(command, env=os.environ | environment, **pipes))
        eventually(lambda: len(started[-1].children()) == 1)
        return started[-1], started[-1].children()

    yield start
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.communicate()


def have_ended(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, processes))


def read_until(pipe, wanted):
    seen = b""
    while wanted not in seen:
        more = os.read(pipe.fileno(), 4096)
        assert more, seen
        seen += more


def test_a_script_with_no_main_guard_runs_once_and_its_exit_ends_the_workers(script):
    process, workers = script()
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, output) == (0, b"once\n5\n"), errors
    assert b"\r" not in errors and have_ended(workers)


@pytest.mark.parametrize(
    "sent",
    [
        signal.SIGKILL,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (signal.SIGINT, signal.SIGTERM)),
    ],
    ids=str,
)
@pytest.mark.parametrize("moment", ["loading", "compiling", "decoding"])
def test_a_signal_to_the_front_end_leaves_no_process_or_shared_memory(
    script, moment, sent, tmp_path
):
    shared_before = set(os.listdir("/dev/shm"))
    cold = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)} if moment == "compiling" else {}
    process, workers = script("forever", **cold)
    if moment == "compiling":
        eventually(lambda: any(tmp_path.glob("*.lock")))
    if moment == "decoding":
        read_until(process.stdout, b"5\n")
        # The store has no name in any file system, so it ends with the processes that map it.
        for worker in workers:
            assert any(each.path.startswith("/memfd:nebulajax") for each in worker.memory_maps())
    process.send_signal(sent)
    process.wait(20)
    eventually(lambda: have_ended(workers), seconds=20)
    assert set(os.listdir("/dev/shm")) <= shared_before


def test_a_worker_that_fails_to_load_says_why_and_nothing_is_left(qwen, monkeypatch):
    assemble = Planner.assemble

    def plan_with_lost_files(self, workers):
        files = workers[-1].start.setups[-1].weights.files
        files |= {name: ("/no/such/weights", name) for name in files}
        return assemble(self, workers)

    monkeypatch.setattr(Planner, "assemble", plan_with_lost_files)
    children = set(psutil.Process().children())
    with pytest.raises(EngineError, match=r"target worker .* failed with .*/no/such/weights"):
        engines.start(qwen)
    assert set(psutil.Process().children()) == children


@pytest.mark.slow
def test_two_engines_mend_one_damaged_cache_at_once(qwen, plain, tmp_path, monkeypatch):
    cache = shutil.copytree(
        os.environ["JAX_COMPILATION_CACHE_DIR"],
        tmp_path / "cache",
        ignore=shutil.ignore_patterns("*.partial.*"),
    )
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(cache))
    for path in cache.iterdir():
        os.utime(path, (0, time.time() - 1000))
    engines.start(qwen).close()
    used = [path for path in cache.glob("*.program") if path.stat().st_mtime > time.time() - 900]
    cut, flipped = sorted(used, key=lambda path: path.stat().st_size)[:2]
    cut.write_bytes(cut.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)

    def run(_):
        with engines.start(qwen) as llm:
            return token_ids(llm, "Hi", greedy(8))

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, range(2))) == [token_ids(plain, "Hi", greedy(8))] * 2
    assert all(caches.read_checked(path) for path in (cut, flipped))


def test_as_in_a_notebook_it_works_inside_an_event_loop_and_outlives_its_thread(qwen, plain):
    made, descriptors = [], psutil.Process().num_fds()
    thread = threading.Thread(target=lambda: made.append(engines.start(qwen)))
    thread.start()
    thread.join()

    async def cell():
        return token_ids(made[0], "Hi", greedy(8))

    assert asyncio.run(cell()) == token_ids(plain, "Hi", greedy(8))
    pid = made.pop().stats()["workers"][0]["pid"]  # The last reference goes, as with `del`.
    assert not psutil.pid_exists(pid) and psutil.Process().num_fds() == descriptors


def test_a_worker_has_its_callers_priority_and_misses_its_ctrl_c(plain):
    pid = plain.stats()["workers"][0]["pid"]
    assert os.getpriority(os.PRIO_PROCESS, pid) == os.nice(0)
    assert os.getsid(pid) == os.getsid(0) and os.getpgid(pid) != os.getpgid(0)


def test_a_stalled_worker_blocks_neither_the_engine_nor_its_closing(qwen):
    llm = engines.start(qwen)
    os.kill(llm.stats()["workers"][0]["pid"], signal.SIGSTOP)

    async def close_while_waiting():
        waiting = asyncio.ensure_future(anext(aiter(llm.stream("Hi"))))
        while not llm.stats()["host_pages_in_use"]:
            await asyncio.sleep(0.01)
        llm.close()
        await waiting

    with pytest.raises(EngineError, match="closed"):
        asyncio.run(close_while_waiting())
