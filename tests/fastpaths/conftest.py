import jax
import pytest

from jaxgd.core.tuning import ACCELERATOR
from jaxgd.fastpaths.gpu.paths import is_hopper


@pytest.fixture
def hopper():
    if not is_hopper(jax.devices()[0]):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def interpreted(tune, monkeypatch):
    """Kernels run on a Hopper GPU if there is one, and otherwise in Pallas's interpreter."""
    if is_hopper(jax.devices()[0]):
        yield
        return
    from jax.experimental.pallas import mosaic_gpu

    tune(hopper=True, **ACCELERATOR)
    # What the interpreter runs does not lower for CUDA. test_choice.py lowers the real kernels.
    monkeypatch.setattr("jaxgd.fastpaths.gpu.trial.lower", lambda *_: None)
    with mosaic_gpu.force_gpu_interpret_mode():
        yield
