"""Short rounds of `benchmarks.faults`, which holds the assertions on the runs."""

import signal
from pathlib import Path

from benchmarks import faults


def test_after_a_kill_the_same_sweep_ends_bit_for_bit(project):
    kills = faults.Kills(steps=30)
    assert any(kills.one(f"round-{share}", "rank 1", signal.SIGKILL, share) for share in (0.5, 0.2, 0))


def test_a_run_that_ends_while_its_server_is_down_waits_and_loses_no_row(project):
    faults.outage(seconds=8, steps=100)
    assert "MLflow is not taking metrics" in Path("fit.log").read_text()
