import dataclasses
import json
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgd
from benchmarks.kills import identical
from jaxgd.checkpoint import records
from jaxgd.checkpoint.folder import Folder
from jaxgd.loop.ending.outcome import Outcome

trees = st.recursive(
    st.none() | st.integers(0, 9).map(np.arange),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.text(max_size=3), inner, max_size=3),
        st.dictionaries(st.integers(), inner, max_size=2),
        st.builds(optax.ScaleByAdamState, inner, inner, inner),
        st.builds(jaxgd.Linear, inner, inner, st.none() | st.just(("a", "b"))),
        st.just(optax.EmptyState()),
    ),
    max_leaves=8,
)


@given(trees)
def test_a_pytree_comes_back_as_it_was(tree):
    assert identical(records.as_tree(records.of_tree(tree)), tree)


def test_every_kind_of_array_comes_back_from_a_folder(tmp_path):
    kinds = (bool, np.uint32, jnp.bfloat16, np.float64, np.complex128)
    tree = {"$array": [np.full((2, 3), np.pi).astype(kind).T for kind in kinds]}
    tree |= {"a/b.c": np.zeros((3, 0), "f"), "": np.array(np.nan)}
    Folder(tmp_path).save({"tree": records.of_tree(tree), "plain": tree})
    record = Folder(tmp_path).newest()[0].record
    assert identical(records.as_tree(record["tree"]), tree)
    assert identical(record["plain"], tree)


def test_another_class_comes_back_as_named_tuples_or_as_itself():
    model = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    fields = dict.fromkeys(field.name for field in dataclasses.fields(Outcome))
    history = {"step": None, "cost": None, "metrics": {}}
    outcome = fields | {"params": records.of_tree(model)}
    record = {
        "lanes": None,
        "outcome": outcome,
        "history": history,
        "path": "loop",
        "solver": "sgd",
    }
    loaded = records.as_part(record).outcome.params
    assert isinstance(loaded, tuple)
    assert identical((loaded.weight, loaded.bias), (model.weight, model.bias))
    assert identical(records.as_part(record, params=model).outcome.params, model)


def test_a_record_imports_nothing():
    node = {"kind": "class", "module": "this", "name": "s", "fields": ["a"], "items": [None]}
    assert records.as_tree(node).a is None
    assert "this" not in sys.modules


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    Folder(tmp_path).save({"a": np.ones(1)})
    path = tmp_path / "jaxgd-checkpoint-000001" / "_CHECKPOINT_METADATA"
    about = json.loads(path.read_text())
    about["custom_metadata"]["format"] += 1
    path.write_text(json.dumps(about))
    with pytest.raises(ValueError, match="upgrade jaxgd"):
        jaxgd.minimize(jnp.cosh, 1.0, checkpoint=tmp_path)
    assert path.exists()


def test_the_state_of_another_loop_is_refused():
    with pytest.raises(ValueError, match="another release"):
        records.as_state(records.of_state({"old": np.ones(2)}), {"new": np.ones(2)})
