import gc
import os
from pathlib import Path

import pytest
import torch

from gpus import any_gpu

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers have imported


def pytest_runtest_setup(item):
    may_be_mocked = {"gpu", "idle_gpu"} & set(item.fixturenames)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available() and not may_be_mocked:
        pytest.skip("there is no CUDA GPU")


@pytest.fixture
def gpu():
    with any_gpu(computes=True) as device:
        yield device


@pytest.fixture
def idle_gpu():
    """For a test that looks at no results, so that the mock driver need not compute them."""
    with any_gpu(computes=False) as device:
        yield device


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """Public data that is not part of the repository; docs/development.md gives its layout."""
    if "TQ_DATA" not in os.environ:
        pytest.skip("TQ_DATA is not set")
    return Path(os.environ["TQ_DATA"])
