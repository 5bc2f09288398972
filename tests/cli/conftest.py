import warnings
from dataclasses import dataclass

import pytest

import lowtide
from lowtide import cli
from lowtide.errors import LowtideWarning


@dataclass
class Result:
    status: int
    text: str
    warnings: list[str]


@pytest.fixture
def command(monkeypatch, capsys, folder):
    """Runs `lowtide` in this process, in the folder with the files."""
    monkeypatch.chdir(folder)

    def run(*arguments):
        with (
            warnings.catch_warnings(record=True) as warned,
            pytest.raises((SystemExit, lowtide.LowtideError)) as caught,
        ):
            warnings.simplefilter("always", LowtideWarning)
            cli.app(list(map(str, arguments)))
        printed = "".join(capsys.readouterr())
        if caught.type is SystemExit:
            return Result(
                caught.value.code, printed, [str(it.message) for it in warned if it.category is LowtideWarning]
            )
        return Result(1, str(caught.value), [])

    return run
