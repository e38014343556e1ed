import gc
import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """Public data that is not part of the repository; docs/development.md gives its layout."""
    if "TQ_DATA" not in os.environ:
        pytest.skip("TQ_DATA is not set")
    return Path(os.environ["TQ_DATA"])
