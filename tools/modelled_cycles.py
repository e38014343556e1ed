"""Modelled cycles of each launch of a batch-1 step: python tools/modelled_cycles.py [TOKENS [BITS]].

The shapes are Llama-3.1-8B's, on an H100. emulator/clock.py says how rough the model is.
"""

import sys

import torch

from emulator.clock import Clock
from emulator.launches import Emulator
from mock_gpu.driver import MockGpu
from stores import make_store
from tq_kernels import operations
from tq_kernels.calls import Attention
from tq_kernels.format import PAGE
from tq_kernels.selection import select_backend
from tq_kernels.store import Count


def main(gpu, emulator, tokens=32768, bits=4):
    clocks = {}
    pages, backend = int(tokens) // PAGE, select_backend("triton", torch.device("cpu"))
    store = make_store("torch", pages=pages, tail=192, dim=128, head_bits=(float(bits),) * 8, dtype=torch.bfloat16)
    store.pool.pages.zero_()
    for column, value in {Count.LENGTH: pages * PAGE + 100, Count.PACKED: pages * PAGE, Count.SINKS: 4}.items():
        store.count(column).fill_(value)
    query, key = torch.randn(1, 32, 1, 128).bfloat16(), torch.randn(1, 8, 1, 128).bfloat16()
    operations.attend(backend, store, query, Attention(0.1))  # its self-check is not timed

    def time_one_program(launch):
        """Of those that share a query in `finish`, the last does the most."""
        *earlier, timed = [(0, 0, share) for share in range(launch.grid[2])]
        emulator.run(launch, earlier)
        emulator.run(launch, [timed], clocks.setdefault(launch.kernel.name, Clock()))

    gpu.execute, new_empty = time_one_program, torch.Tensor.new_empty
    torch.Tensor.new_empty = lambda *arguments: new_empty(*arguments).fill_(1)  # as if every split had run
    operations.append(backend, store, key, key)
    operations.attend(backend, store, query, Attention(0.1))
    for name, clock in clocks.items():
        costliest = ", ".join(f"{source} {cycles}" for source, cycles in clock.cycles_by_source.most_common(6))
        print(f"{name:7} {clock.instructions:6} instructions {clock.cycles:6} cycles; most at {costliest}")
    print("step", sum(clock.cycles for clock in clocks.values()))


if __name__ == "__main__":
    with MockGpu(90) as gpu, Emulator() as emulator:
        main(gpu, emulator, *sys.argv[1:])
