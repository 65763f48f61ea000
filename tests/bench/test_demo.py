import re
import sys
from types import SimpleNamespace

import pytest
import torch

from arcweld import _cli
from arcweld.bench import _demo
from arcweld.bench._results import Settings

pytestmark = pytest.mark.usefixtures("known_ceilings")


@pytest.fixture
def briefly(monkeypatch):
    monkeypatch.setattr(_cli, "_QUICK", Settings(budget_seconds=0.001, least_repetitions=2, turn_seconds=0.001))
    monkeypatch.setattr(_demo, "_NARROW", _demo._NARROW | {"hidden_size": 32, "intermediate_size": 64})


def test_the_demo_shows_a_step_and_the_head(arcweld, briefly):
    pytest.importorskip("transformers")
    outcome = arcweld("demo", "--device", "cpu")
    assert outcome.code == 0
    step = outcome.out.partition(": training step")[2].partition("- Floor")[0]
    assert re.findall(r"^(\w+) +[\d.]+ m?s", step, re.M) == ["arcweld", "plain"]
    assert re.search(r"^linear_logp .*: forward \+ backward", outcome.out, re.M)
    assert re.search(r"runs at [\d.]+ times the plain model's speed, in \d+% of its memory", outcome.out)


def test_without_transformers_only_the_head_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    selection = _demo.select(torch.device("cpu"))
    assert [job.suite.name for job in selection.jobs] == ["linear_logp"]
    assert "needs transformers" in selection.left_out[0]


@pytest.mark.parametrize(("gibibytes", "layers"), [(24, 8), (79, 28)])
def test_a_small_card_gets_a_smaller_step(monkeypatch, gibibytes, layers):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gibibytes * 2**30))
    step, head = _demo.select(torch.device("cuda", 0)).jobs
    assert (step.shape[2], [each.name for each in step.variants]) == (layers, ["arcweld", "plain"])
    assert "compile" in [each.name for each in head.variants]
