"""A patched model that an earlier release pickled."""

from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

from harness.op_counts import OpCounter

STORED = Path(__file__).parents[1] / "stored" / "822eb80" / "patched_model.pt"


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="it holds a model of transformers 5.27")
def test_it_opens_patched_and_gives_its_loss():
    stored = torch.load(STORED, weights_only=False)
    with OpCounter() as counter:
        output = stored["model"](stored["input_ids"], labels=stored["input_ids"])
    torch.testing.assert_close(output.loss, stored["loss"])
    assert output.logits is None
    assert counter.parts.keys() == {"loss", "linear", "norm", "residual", "activation", "rotary", "experts"}
