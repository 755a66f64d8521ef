"""The long form of the suite's random schedules."""

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny-llama", "tiny-moe", "tiny-neox"])
def test_a_thousand_schedules_change_no_bit(model, detcheck):
    done = detcheck("schedules", "--set", f"model=builtin:{model}")
    assert done.status == 0, done.out + done.err
    assert len(done.result["runs"]) == 1001
    assert (done.result["findings"], done.result["notes"]) == ([], [])
    for event in ("cache_hits", "preemptions", "evictions", "mixed_steps", "cancellations"):
        assert sum(run["observed"][event] > 0 for run in done.result["runs"]) > 100, event
