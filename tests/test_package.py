import ast
import collections
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxgd

ROOT = Path(__file__).parents[1]


def test_every_public_name_can_be_imported():
    assert set(jaxgd._HOMES) <= set(jaxgd.__all__) == set(dir(jaxgd))
    for name in jaxgd.__all__:
        assert getattr(jaxgd, name).__name__.split(".")[-1] == name
    with pytest.raises(AttributeError, match="minimise"):
        _ = jaxgd.minimise


def test_only_the_two_public_ridge_cvs_share_a_name():
    modules = (ast.parse(path.read_text()) for path in ROOT.glob("jaxgd/**/*.py"))
    classes = (
        node for tree in modules for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    )
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == ["RidgeCV"]


@pytest.mark.parametrize("function", ["minimize", "sweep"])
def test_the_signature_and_the_help_have_the_options_of_the_manual(function):
    tables = (ROOT / "docs/api.md").read_text().partition("## Results")[0]
    tables = tables if function == "sweep" else tables.partition("`sweep(")[0]
    rows = re.findall(r"^\| (`.*?) \|", tables, re.MULTILINE)
    documented = {name for row in rows for name in re.findall(r"`(\w+)`", row)}
    documented -= {"check"} if function == "sweep" else set()
    call = getattr(jaxgd, function)
    assert inspect.signature(call).parameters.keys() - {"cost", "start", "data"} == documented
    assert all(f"    {name}: " in call.__doc__ for name in documented)
    with pytest.raises(TypeError, match=f"{function} has no option 'rate'"):
        call(abs, 1.0, learning_rate=[0.1], rate=1)


def test_a_run_with_no_checkpoint_imports_no_checkpoint_code():
    script = "import jaxgd, sys; jaxgd.minimize(abs, 1.0, steps=1); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "jaxgd.runtime.run" in modules
    assert not [name for name in modules if re.match(r"jaxgd.*(checkpoint|identity)|orbax", name)]


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    words = {word for code in re.findall(r"`([^`]+)`", text) for word in re.findall(r"\w+", code)}
    modules = jaxgd, jaxgd.analytic, jaxgd.linalg, jaxgd.plot
    names = {name for module in modules for name in module.__all__}
    for module in jaxgd.costs, importlib.import_module("jaxgd.sklearn"):
        own = vars(module).items()
        names |= {n for n, v in own if getattr(v, "__module__", "") == module.__name__}
    assert {name for name in names if not name.startswith("_")} - words == set()


def test_the_changelog_begins_with_this_release():
    headings = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == jaxgd.__version__
