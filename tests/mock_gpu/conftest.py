"""These tests need Triton's compiler in place of its interpreter, so the Makefile runs them by themselves."""

import contextlib
import importlib.util
import os

import pytest
import torch


@pytest.fixture
def mock_gpu():
    if os.environ.get("TRITON_INTERPRET") != "0" or torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        pytest.skip("it needs Triton, TRITON_INTERPRET=0 and no real GPU")
    from mock_gpu.driver import MockGpu

    with contextlib.ExitStack() as gpus, torch.no_grad():
        yield lambda *arguments, **options: gpus.enter_context(MockGpu(*arguments, **options))
