import jax
import pytest

from jaxgd.descent.fastpaths import fusion
from jaxgd.descent.runtime.devices import Layout


@pytest.fixture
def mosaic():
    if jax.__version_info__ < (0, 11):
        pytest.skip("the kernels need JAX 0.11")


@pytest.fixture
def hopper():
    if not fusion._on_one_hopper(Layout()):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def interpreted(mosaic, monkeypatch):
    """Kernels run on a Hopper GPU if there is one, and otherwise in Pallas's interpreter."""
    if fusion._on_one_hopper(Layout()):
        yield
        return
    from jax.experimental.pallas import mosaic_gpu

    monkeypatch.setattr(fusion, "_on_one_hopper", lambda *_: True)
    monkeypatch.setattr(fusion, "_lowers", lambda *_: True)
    with mosaic_gpu.force_gpu_interpret_mode():
        yield
