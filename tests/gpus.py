"""The device of a test that is marked `gpu`: a real GPU, or else the mock driver."""

import contextlib
import importlib.util
import os

import pytest
import torch


def can_mock():
    is_compiling = os.environ.get("TRITON_INTERPRET") == "0" and importlib.util.find_spec("triton") is not None
    return is_compiling and not torch.cuda.is_available()


class RealGpu:
    device, is_real = "cuda", True

    @contextlib.contextmanager
    def without_waits(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class MockedGpu:
    device, is_real = "cpu", False

    @contextlib.contextmanager
    def without_waits(self):
        from mock_gpu.waits import counting_waits

        with counting_waits() as waits:
            yield
        assert not waits


@contextlib.contextmanager
def any_gpu(*, computes):
    """computes: whether the mock driver's launches run in the emulator, which is slow."""
    if torch.cuda.is_available():
        yield RealGpu()
        return
    if not can_mock():
        pytest.skip("there is no CUDA GPU, and the mock driver needs Triton with TRITON_INTERPRET=0")
    from emulator.launches import Emulator
    from mock_gpu.driver import MockGpu

    with Emulator() if computes else contextlib.nullcontext() as emulator, MockGpu(multiprocessors=1, execute=emulator):
        yield MockedGpu()
