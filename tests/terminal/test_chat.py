"""`nebulajax chat` as a person uses it, in a terminal and through pipes."""

import subprocess

import pytest

from tests.support import engines
from tests.support.screens import COMMAND, Terminal
from tests.support.serving import serving

pytestmark = pytest.mark.slow

SMALL = [f"--{name}={value}" for name, value in engines.SMALL.items()]
GREEDY = ["--temperature=0", "--max_tokens=12", "--ignore_eos"]


@pytest.fixture(scope="module")
def http(qwen):
    with serving(qwen, api_key="k") as (client, _):
        client.headers["x-api-key"] = "k"
        yield client


def run(*arguments, piped=b""):
    return subprocess.run([COMMAND, *arguments], input=piped, capture_output=True, timeout=200)


def test_here_or_on_a_server_a_pipe_gets_what_generate_streams(qwen, http):
    turns = [{"role": "system", "content": "S"}, {"role": "user", "content": "Sum up:\n\nCafé"}]
    body = {"messages": turns, "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    message = http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    asked = ["--system=S", "--prompt=Sum up:", *GREEDY]
    for done in (
        run("chat", f"--url={http.base_url}/v1", "--api_key=k", *asked, piped="Café\n".encode()),
        run("chat", qwen, *SMALL, *asked, piped="Café\r\n".encode("utf-16")),
        run("generate", qwen, *SMALL, *GREEDY, "--system=S", "--prompt=Sum up:\n\nCafé"),
    ):
        assert done.stdout.decode() == message["content"] + "\n", done.stderr


def test_a_missing_key_or_server_is_explained(http):
    assert b"pass --api_key" in run("chat", f"--url={http.base_url}", piped=b"Hi").stderr
    assert b"There is no message" in run("chat", f"--url={http.base_url}").stderr
    wrong = run("chat", "other", f"--url={http.base_url}", "--api_key=k", piped=b"Hi")
    assert wrong.returncode == 1 and b"is not served on this route" in wrong.stderr


def test_a_person_chats_stops_a_reply_and_finds_the_history_again(tmp_path):
    flags = ["chat", "--config=tiny", "--ignore_eos", "--max_target_batch=1", "--max_draft_batch=1"]
    terminal = Terminal(*flags, XDG_STATE_HOME=str(tmp_path))
    terminal.type("Helo\x1b[Dl\r")  # With an arrow key.
    terminal.wait_for(lambda text: len(text.partition(">>> Hello")[2]) > 20)
    terminal.process.sendintr()
    terminal.wait_for(lambda text: "stopped" in text and "tokens a round" in text)
    terminal.type("/nonsense\r")
    terminal.wait_for(lambda text: "There is no /nonsense" in text)
    terminal.type("/bye\r")
    terminal.wait_for(lambda _: not terminal.process.isalive())
    assert terminal.process.exitstatus == 0 and "Starting workers" in terminal.text
    history = tmp_path / "nebulajax" / "history"
    assert history.stat().st_mode & 0o077 == 0

    terminal = Terminal(*flags, XDG_STATE_HOME=str(tmp_path))
    terminal.type("\x1b[A" * 3)
    terminal.wait_for(lambda text: text.endswith(">>> Hello"))
    terminal.process.close()
