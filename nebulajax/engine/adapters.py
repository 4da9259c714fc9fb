"""The adapters that an engine knows: those that have a name, and those that requests bring."""

import collections
import os
import threading
from typing import NamedTuple

from nebulajax.config import Config
from nebulajax.engine.file_copies import OwnCopy
from nebulajax.errors import ConfigError, RequestError
from nebulajax.inputs import LoRARequest
from nebulajax.models.loading.fingerprints import version_of
from nebulajax.models.loading.folder import Folder
from nebulajax.models.loading.lora import CONFIG_FILE, Adapter, adapter_file, open_adapter
from nebulajax.models.spec import ModelSpec

_MOST_REMEMBERED = 32  # Of those that requests bring.


class KeptAdapter(NamedTuple):
    adapter: Adapter
    copy: OwnCopy  # Its file lasts for as long as a request or a worker may need it.
    source: str
    version: object  # Of the files that it was made from.


class AdapterLibrary:
    """Its methods are safe from any thread, and may block."""

    def __init__(self, config: Config, spec: ModelSpec) -> None:
        self._config = config
        self._spec = spec
        self._lock = threading.Lock()
        self._remembered = collections.OrderedDict[str, KeptAdapter]()  # By source.
        self.default = self._open(config.adapter) if config.adapter else None
        # It is replaced, and never changed, so that it can be read with no lock.
        self.named = {name: self._open(path) for name, path in (config.lora_modules or {}).items()}

    def load(self, name: str, source: str, *, may_replace: bool) -> None:
        """Requests that have the one which it replaces go on with that."""
        kept = self._open(source, is_newest=True)
        with self._lock:
            if name in self.named and not may_replace:
                raise ConfigError(f"There is an adapter {name!r:.200} already; set load_inplace.")
            self.named = self.named | {name: kept}

    def unload(self, name: str) -> bool:
        """Returns whether there was one."""
        with self._lock:
            if unloaded := self.named.get(name):
                self._remembered.pop(unloaded.source, None)
            self.named = {other: kept for other, kept in self.named.items() if other != name}
        return unloaded is not None

    def close(self) -> None:
        """Forgets every adapter, so that the copies of their files are deleted."""
        with self._lock:
            self._remembered.clear()
            self.named = {}
            self.default = None

    def for_request(self, request: LoRARequest | None) -> KeptAdapter | None:
        if request is None:
            return self.default
        if not isinstance(request, LoRARequest):
            raise RequestError("lora_request must be a LoRARequest.", "lora_request")
        try:
            if request.lora_path:
                return self._open(os.fspath(request.lora_path))
        except ConfigError as error:
            raise RequestError(str(error), "lora_request") from None
        if kept := self.named.get(request.lora_name):
            return kept
        message = f"There is no adapter {request.lora_name!r:.200}; give its lora_path."
        raise RequestError(message, "lora_request")

    def _open(self, source: str, *, is_newest: bool = False) -> KeptAdapter:
        """Files that have changed since the last time are another adapter."""
        if not self._config.enable_lora:
            raise ConfigError("This engine takes no adapters; start it with enable_lora.")
        try:
            folder = Folder(source, CONFIG_FILE, is_newest=is_newest)
            settings = folder.read_json(CONFIG_FILE)
            form, path = adapter_file(folder)
            version = version_of(str(path)), repr(settings)
            with self._lock:
                kept = self._remembered.pop(source, None)
            if not kept or kept.version != version:
                copy = OwnCopy(is_for_a_cluster=bool(self._config.ray_address))
                adapter = open_adapter(self._spec, settings, form, copy.keep(path))
                kept = KeptAdapter(adapter, copy, source, version)
            rank = kept.adapter.rank
            if rank > (self._config.max_lora_rank or 0):
                raise ConfigError(f"its rank is {rank}; start the engine with max_lora_rank={rank}")
        except ConfigError as error:
            raise ConfigError(f"Cannot load adapter {source!r:.200}: {error}.") from None
        with self._lock:
            self._remembered[source] = kept
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered.popitem(last=False)
        return kept
