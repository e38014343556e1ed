import json

import pytest

from helpers import ROOT, needs_triton, run_python


@pytest.mark.slow
@needs_triton
def test_a_step_takes_four_launches_and_no_wait():
    steps = [json.loads(line) for line in run_python(ROOT / "tools" / "host_time.py").splitlines() if line[0] == "{"]
    assert len(steps) >= 4
    assert all(step["host_microseconds"] and 4 < step["launches"] < 4.2 and not step["waits"] for step in steps)
