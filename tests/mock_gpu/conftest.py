"""These tests need Triton's compiler in place of its interpreter, so the Makefile runs them by themselves."""

import contextlib

import pytest
import torch

from gpus import can_mock


@pytest.fixture
def mock_gpu():
    if not can_mock():
        pytest.skip("it needs Triton, TRITON_INTERPRET=0 and no real GPU")
    from mock_gpu.driver import MockGpu

    with contextlib.ExitStack() as gpus, torch.no_grad():
        yield lambda *arguments, **options: gpus.enter_context(MockGpu(*arguments, **options))
