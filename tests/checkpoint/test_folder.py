import os

from benchmarks import kills
from tests.saving import STEPS


def test_real_kills_resume_to_the_identical_result(tmp_path, monkeypatch, own_tuning):
    """`python -m benchmarks.kills` makes twenty, of longer runs."""
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", cache)
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    _, cut_short, exact = zip(*kills.trials("minimize", STEPS, count=3, seed=0), strict=True)
    assert exact == (True,) * 3
    assert cut_short[::2] == (True, True)
