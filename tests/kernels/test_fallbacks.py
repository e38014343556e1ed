"""What happens on a GPU machine where Triton cannot do its work."""

import pytest
import torch

from helpers import feed, filled, needs_triton, relative_error, run_python
from tq_kernels import selection

pytestmark = needs_triton


@pytest.fixture
def break_launches(monkeypatch):
    from tq_kernels.triton_backend.backend import TritonBackend

    def patch(error, spared=()):
        launch = TritonBackend.launch

        def failing(self, kernel, *arguments, **named):
            if kernel.fn.__name__ not in spared:
                raise error
            launch(self, kernel, *arguments, **named)

        monkeypatch.setattr(TritonBackend, "launch", failing)

    selection.select_backend.cache_clear()
    yield patch
    selection.select_backend.cache_clear()


def test_without_a_c_compiler_auto_takes_torch_and_names_the_cure(break_launches, monkeypatch):
    break_launches(RuntimeError("Failed to find C compiler."))
    monkeypatch.setattr(selection, "_suits_triton", lambda device: True)
    with pytest.warns(UserWarning, match="Failed to find C compiler.*python3-dev"):
        assert selection.select_backend("auto", torch.device("meta")).name == "torch"


def test_a_triton_kernel_too_large_for_shared_memory_gives_way(break_launches):
    from triton.runtime.errors import OutOfResources

    break_launches(OutOfResources(200_000, 100_000, "shared memory"), spared=("append", "decode"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    prompt, new = torch.randn(2, 1, 2, 200, 32, device=device), torch.randn(3, 1, 2, 1, 32, device=device)
    with pytest.warns(UserWarning, match="do not fit this GPU"):
        cache = filled(*prompt, backend="triton")
    assert relative_error(feed(cache, *new), feed(filled(*prompt, backend="torch"), *new)) < 1e-3
    assert cache.describe().rows[0].attention == "chunked"


@pytest.mark.slow
def test_heads_of_512_channels_really_do_not_fit_a_small_gpu():
    script = """
import warnings, torch, stores
from tq_kernels import operations
from tq_kernels.calls import Attention
from tq_kernels.triton_backend.offline import CompilingBackend

compiler, store = CompilingBackend(89), stores.make_store("torch", dim=512, head_bits=(8,), dtype=torch.bfloat16)
with warnings.catch_warnings(record=True) as caught:
    operations.attend(compiler, store, torch.zeros(1, 4, 1, 512, dtype=torch.bfloat16), Attention(1.0))
print(compiler.fuses(store), *(warning.message for warning in caught))
"""
    assert run_python("-c", script).startswith("False TurboQuantCache's kernels for heads of 512 channels do not fit")
