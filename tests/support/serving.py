import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import openai

from tests.support import engines


@contextlib.contextmanager
def serving(model, *more_flags, **options):
    """Gives a client and the process, whose `log` is all that it has printed."""
    options = (
        engines.SMALL | {"model": model, "draft_model": model, "depth": 5, "port": 0} | options
    )
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    command = [sys.executable, "-m", "launch.serve", *flags, *more_flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        process.log = Path(log.name).read_text
        try:
            engines.eventually(
                lambda: "Serving " in process.log() or process.poll() is not None, 200
            )
            assert process.poll() is None, process.log()
            url = re.search(r"(http://\S+)/v1", process.log())[1]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield http, process
        finally:
            process.kill()


def sdk(http, api_key="none"):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=api_key, max_retries=0)
