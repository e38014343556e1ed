import pytest

from helpers import ROOT, needs_triton, run_python


@pytest.mark.slow
@needs_triton
def test_a_steps_cycles_are_those_of_its_four_launches():
    printed = run_python("-E", ROOT / "tools" / "modelled_cycles.py", "4096")  # -E: without the tests' own path
    *launches, step = (line.split() for line in printed.splitlines())
    assert [launch[0] for launch in launches] == ["append", "fold", "attend", "finish"]
    assert int(step[1]) == sum(int(launch[3]) for launch in launches)
