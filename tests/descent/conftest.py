import optax
import pytest

import jaxgd


@pytest.fixture(params=["minimize", "sweep"])
def run(request, dtype):
    """A run, by itself or in a lane beside one that blows up."""

    def alone(*args, **options):
        return jaxgd.minimize(*args, check=False, **options)

    def in_a_lane(*args, learning_rate=0.01, **options):
        if isinstance(options.get("optimizer"), optax.GradientTransformation):
            return jaxgd.sweep(*args, over={"seed": [0, 1]}, **options)[1]
        return jaxgd.sweep(*args, learning_rate=[1e30, learning_rate], **options)[1]

    return alone if request.param == "minimize" else in_a_lane
