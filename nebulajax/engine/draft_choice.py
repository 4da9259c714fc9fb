"""Goes through the drafts that a target could have, fetches each as it comes up, and says so."""

import logging
from collections.abc import Iterator

import huggingface_hub

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import CPU
from nebulajax.hardware.discovery import Machine
from nebulajax.models.loading.folder import Folder
from nebulajax.planning.drafts import Candidate, candidates
from nebulajax.planning.models import Model

_log = logging.getLogger(__name__)


class DraftChoice:
    def __init__(self, config: Config, target: Model, machine: Machine) -> None:
        """`config` is the target's, with no draft."""
        card = machine.devices[0].card if machine.devices else CPU
        self.candidates = candidates(config, target, card)
        self._config = config
        free_bytes = sum(device.free_bytes for device in machine.devices)
        self._spare_bytes = (free_bytes or machine.free_host_bytes) - target.weight_bytes
        self._passed_over: dict[Candidate, str] = {}  # With the reason.

    def available(self) -> Iterator[Candidate]:
        """The best first. One is downloaded only once those before it have been passed over."""
        for candidate in self.candidates:
            if candidate.nbytes > self._spare_bytes:
                self.pass_over(candidate, "There is no memory for it.")
            elif self._fetch(candidate):
                yield candidate

    def pass_over(self, candidate: Candidate, reason: str) -> None:
        self._passed_over[candidate] = reason

    def announce(self, chosen: Candidate | None, *, has_lookup: bool) -> None:
        """Logs one line: which draft and why, or why there is none."""
        if chosen:
            line = (
                f"Drafting with {chosen.description} ({chosen.name}), which is expected to make "
                f"one request {chosen.gain:.1f} times as fast."
            )
        else:
            line = "Drafting by lookup alone." if has_lookup else "Decoding without a draft."
            if not self.candidates:
                line += " No draft is expected to pay for its time beside this model."
            elif not self._passed_over:
                line += " No card is left over for one."
        for candidate, reason in self._passed_over.items():
            if candidate != chosen:
                line += f" Passed over {candidate.description} ({candidate.name}): {reason}"
        _log.warning("%s", line)

    def _fetch(self, candidate: Candidate) -> bool:
        """Returns whether its weights are now on this machine, or are not needed."""
        if not candidate.download_bytes or self._config.load_format == "dummy":
            return True
        cached = huggingface_hub.try_to_load_from_cache(candidate.name, "model.safetensors")
        if isinstance(cached, str):
            return True
        if not self._config.download_draft:
            self.pass_over(candidate, "It is not downloaded, and download_draft is off.")
            return False
        _log.warning(
            "Downloading the draft %s (about %.1f GB); download_draft=false turns this off.",
            candidate.name,
            candidate.download_bytes / 1e9,
        )
        try:
            Folder(candidate.name).weight_files()
        except ConfigError as error:
            self.pass_over(candidate, f"It could not be downloaded: {error}.")
            return False
        return True
