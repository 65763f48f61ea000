"""`examples/score_text.py`, on a real pretrained model."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.models import PRETRAINED

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "score_text.py")
TEXT = "An arc welder joins two pieces of steel by melting their edges with an electric current."

pytestmark = pytest.mark.download


def score(monkeypatch, text):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, text, "--device", "cpu"])
    runpy.run_path(EXAMPLE, run_name="__main__")


def test_agrees_with_the_models_own_loss(monkeypatch, capsys):
    score(monkeypatch, TEXT)
    *token_lines, summary = capsys.readouterr().out.splitlines()

    token_ids = AutoTokenizer.from_pretrained(PRETRAINED)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        own = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)(token_ids, labels=token_ids)
    own_logps = -torch.nn.functional.cross_entropy(own.logits[0, :-1], token_ids[0, 1:], reduction="none")
    assert [float(line.split()[0]) for line in token_lines] == pytest.approx(own_logps.tolist(), abs=2e-4)
    assert float(summary.split()[1]) == pytest.approx(own.loss.exp().item(), rel=1e-4)


def test_a_text_of_one_token_is_refused(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        score(monkeypatch, "a")
    assert "at least 2 tokens, but has 1" in capsys.readouterr().err
