"""What the supervisor knows of one worker."""

import dataclasses
from concurrent.futures import Future

from nebulajax.engine.busy_meter import BusyMeter
from nebulajax.engine.host import CRASHED
from nebulajax.engine.launcher import Launched
from nebulajax.protocol import messages

NO_PROGRESS = messages.Progress("starting", 0)


@dataclasses.dataclass(eq=False)
class SupervisedWorker:
    """A worker, through all the processes that it has had."""

    index: int
    role: str
    state: str = "starting"
    launched: Launched | None = None  # Its latest process.
    progress: messages.Progress = NO_PROGRESS
    silent_s: float = 0  # Since its last message.
    stalled_s: float = 0  # Since its start last made progress.
    ready_since_s: float | None = None
    restart_at_s: float | None = None  # While it waits to be restarted.
    recent_deaths: int = 0  # Since it last served steadily.
    restarts: int = 0
    has_hung: bool = False  # Whether that ended its latest process.
    has_default_graphs: bool = False  # Since whole CUDA graphs may have ended one.
    last_error: str = ""
    held: int = 0  # The number of the last `Hold` that its process has carried out.
    compiles_after_warmup: int = 0
    busy: BusyMeter = dataclasses.field(default_factory=BusyMeter)
    pending_add: Future[int] | None = None  # Until a new worker is ready.
    pending_removal: Future[int] | None = None

    @property
    def is_warming_up(self) -> bool:
        return self.progress.activity == messages.WARMING_UP

    @property
    def may_drop_graphs(self) -> bool:
        assert self.launched
        return self.launched.plan.start.wants_whole_graphs and not self.has_default_graphs

    def may_be_due_to_graphs(self, exit_status: str) -> bool:
        """Loops and collectives in a CUDA graph are known to abort and to hang."""
        if self.pending_removal or not self.may_drop_graphs:
            return False
        has_crashed = self.has_hung or exit_status.startswith(CRASHED)
        return self.is_warming_up or (self.ready_since_s is not None and has_crashed)

    def __str__(self) -> str:
        """How a message names it."""
        role = "co-located" if self.role == "both" else self.role
        name = f"The {role} worker {self.index}"
        if not self.launched:
            return name
        return f"{name} (pid {self.launched.pid} on {self.launched.address})"
