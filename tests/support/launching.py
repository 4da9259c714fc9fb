import os
import subprocess
import sys


def launch(name, *flags, **environment):
    command = [sys.executable, "-m", f"launch.{name}", *flags]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | environment
    )
