import json
from typing import NamedTuple

import pytest

from jaxgd.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def model(self):
        return {**self.json["coef"], "intercept": self.json["intercept"]}

    @property
    def message(self):
        """A failure is one line on standard error, and nothing else."""
        assert (self.code != 0, self.out, self.err.count("\n")) == (True, "", 1), self
        return self.err


@pytest.fixture
def jaxgd(capsys):
    def run(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as exit:
            code = exit.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return save
