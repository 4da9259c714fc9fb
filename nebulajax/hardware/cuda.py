"""The few calls of NVIDIA's driver that JAX has no equal of."""

import ctypes
from typing import Any

_NON_BLOCKING = 1  # Such a stream never waits for the default one.


def load_driver() -> Any:
    """None if there is none. Loading it opens no card."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


class CudaError(RuntimeError):
    pass


class CardContext:
    """A card's primary context, which is the one that XLA uses too."""

    def __init__(self, driver: Any, index: int) -> None:
        if driver is None:
            raise CudaError("libcuda.so.1 cannot be loaded")
        self._driver = driver
        self._handle = ctypes.c_void_p()
        device = ctypes.c_int()
        self.call("cuDeviceGet", ctypes.pointer(device), index)
        self.call("cuDevicePrimaryCtxRetain", ctypes.pointer(self._handle), device)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise CudaError(f"{name} gave CUDA error {status}")

    def enter(self) -> None:
        """Each thread must, before its calls."""
        self.call("cuCtxSetCurrent", self._handle)

    def memory_bytes(self) -> tuple[int, int]:
        """Free and total. JAX does not say how much a display or another program holds."""
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        self.enter()
        self.call("cuMemGetInfo_v2", ctypes.pointer(free), ctypes.pointer(total))
        return free.value, total.value


class CopyStream:
    """Copies that wait for nothing of XLA's. Each is a host address, a device's, and a size."""

    def __init__(self, context: CardContext) -> None:
        self._context = context
        self._handle = ctypes.c_void_p()
        context.enter()
        context.call("cuStreamCreate", ctypes.pointer(self._handle), _NON_BLOCKING)

    def to_device(self, copies: list[tuple[int, int, int]]) -> None:
        """Returns when they have ended."""
        self._context.enter()
        for host, device, nbytes in copies:
            self._queue("cuMemcpyHtoDAsync_v2", device, host, nbytes)
        self._context.call("cuStreamSynchronize", self._handle)

    def to_host(self, copies: list[tuple[int, int, int]]) -> None:
        """Returns when they have ended."""
        self._context.enter()
        for host, device, nbytes in copies:
            self._queue("cuMemcpyDtoHAsync_v2", host, device, nbytes)
        self._context.call("cuStreamSynchronize", self._handle)

    def _queue(self, name: str, destination: int, source: int, nbytes: int) -> None:
        addresses = ctypes.c_void_p(destination), ctypes.c_void_p(source)
        self._context.call(name, *addresses, ctypes.c_size_t(nbytes), self._handle)
