import importlib
import types

import pytest

import jaxgd


def test_every_public_name_can_be_imported():
    assert set(jaxgd._HOMES) <= set(jaxgd.__all__) == set(dir(jaxgd))
    for name in jaxgd.__all__:
        assert getattr(jaxgd, name).__name__.split(".")[-1] == name
    with pytest.raises(AttributeError, match="minimise"):
        _ = jaxgd.minimise


def test_a_module_does_not_take_the_place_of_its_function():
    for name, home in jaxgd._HOMES.items():
        module = importlib.import_module(f"jaxgd.{home}")
        setattr(jaxgd, name, module)  # what the first import of jaxgd/NAME.py does
        assert not isinstance(getattr(jaxgd, name), types.ModuleType)
