"""Stands in for NVIDIA's driver, where the device's memory is the host's."""

import ctypes
import time

import jax


class Driver:
    """`fault` is None, or `loses bytes`, `waits`, `hangs` or `refuses`."""

    def __init__(self, fault=None):
        self.fault = fault
        self.sizes = []
        self._queued = {}  # By stream. Nothing is copied until it is waited for.

    def __getattr__(self, name):
        assert name in ("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent")
        return lambda *arguments: 0

    def cuStreamCreate(self, stream, flags):
        assert flags == 1  # CU_STREAM_NON_BLOCKING
        stream.contents.value = len(self._queued) + 1
        self._queued[stream.contents.value] = []
        return 0

    def _queue(self, destination, source, nbytes, stream):
        self.sizes.append(nbytes.value)
        self._queued[stream.value].append((destination, source, nbytes.value))
        return 801 if self.fault == "refuses" else 0

    cuMemcpyHtoDAsync_v2 = cuMemcpyDtoHAsync_v2 = _queue

    def cuStreamSynchronize(self, stream):
        if self.fault == "hangs":
            time.sleep(1e6)
        if self.fault == "waits":
            jax.block_until_ready(jax.live_arrays())
        queued = self._queued[stream.value]
        while queued:
            destination, source, nbytes = queued.pop()
            ctypes.memmove(destination, source, nbytes - (self.fault == "loses bytes"))
        return 0
