"""Ends a helper process with the one that started it, however that one ends."""

import os
import threading
import time


def exit_with_parent(parent_pid: int) -> None:
    """A pipe or socket could not tell, since a fork of the parent may hold it open."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.25)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
