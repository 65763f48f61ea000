from collections import namedtuple
from pathlib import Path

import pytest

from arcweld._cli import main
from arcweld.bench import _run
from arcweld.bench._clock import Clock
from bench.planted import CEILINGS

Outcome = namedtuple("Outcome", "code out err")


@pytest.fixture
def arcweld(capsys, monkeypatch):
    """Runs the command line in this process, on a CPU whose cache is quick to flush."""
    monkeypatch.setattr(Clock, "cache_bytes", 1 << 16)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return Outcome(exit_info.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def known_ceilings(monkeypatch):
    monkeypatch.setattr(_run, "measure_ceilings", lambda *arguments: CEILINGS)


@pytest.fixture
def saved():
    """A result file in format version 1. Its figures are made up."""
    return Path(__file__).with_name("results_v1.json")
