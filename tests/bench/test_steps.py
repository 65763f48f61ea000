"""The whole-step suites, on their own architectures at a tiny width."""

import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

from arcweld.bench import Variant, _results
from arcweld.bench._suites import step

NARROW = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 16}
SHAPES = {"qwen3_step": "2,32,2,256", "qwen3_moe_step": "2,32,2,256,8"}


@pytest.fixture
def run(arcweld, monkeypatch, tmp_path):
    def run(name, *options, variants=()):
        suite = getattr(step, name)
        narrow = partial(step.make_case, suite.case.args[0] | NARROW)
        monkeypatch.setattr(step, name, replace(suite, case=narrow, variants=[*variants, *suite.variants]))
        path = tmp_path / "out.json"
        outcome = arcweld("bench", name, "--shape", SHAPES[name], "--budget", 0.001, "--json", path, *options)
        (result,) = _results.load(path).cases[0].passes
        return outcome, result, {row.variant: row for row in result.rows}

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SHAPES)
def test_a_step_is_timed_checked_and_reported(run, arcweld, tmp_path, name, device):
    variants = ["--variant=arcweld", "--variant=arcweld-keep", "--variant=plain"]
    outcome, result, rows = run(name, "--device", device, *variants, "--plot", tmp_path)
    assert outcome.code == 0, outcome.out
    assert {row.status for row in rows.values()} == {"ok"}
    assert (result.name, result.tokens) == ("training step", 64)
    assert rows["arcweld"].accuracy.keys() == {"grad_first_norm", "grad_last_norm"}
    assert "tokens/s" in outcome.out
    assert arcweld("report", tmp_path / "out.json").out == outcome.out
    assert arcweld("compare", tmp_path / "out.json", tmp_path / "out.json").code == 0
    assert (tmp_path / f"{name}.png").exists()


def test_failures_are_rows_and_memory_counts_the_optimisers_state(run):
    sizes = []

    @contextmanager
    def too_large(model):
        sizes.append(4 * model.num_parameters())
        raise torch.OutOfMemoryError("Tried to allocate 9 GiB")
        yield

    @contextmanager
    def another_epsilon(model):
        model.model.norm.variance_epsilon = 1.0
        yield

    variants = [Variant("large", too_large, peer=True), Variant("bad", another_epsilon)]
    outcome, _, rows = run("qwen3_step", "--device", "cpu", variants=variants)
    assert [rows[name].status for name in ("large", "bad", "arcweld")] == ["out of memory", "wrong", "ok"]
    assert outcome.code == 1
    assert "OOM" in outcome.out
    assert rows["arcweld"].peak_bytes >= 4 * sizes[0]


def test_ligers_patches_end_with_its_variant():
    pytest.importorskip("liger_kernel.transformers.monkey_patch")
    case = step.make_case(step.QWEN3_1_7B | NARROW, 1, 8, 1, 64, dtype=torch.float32, device=torch.device("cpu"))
    before, forward = dict(vars(modeling_qwen3)), modeling_qwen3.Qwen3ForCausalLM.forward
    with step.with_liger(case.make_model()):
        assert "liger" in modeling_qwen3.apply_rotary_pos_emb.__module__
    assert vars(sys.modules[modeling_qwen3.__name__]) == before
    assert modeling_qwen3.Qwen3ForCausalLM.forward is forward


def test_the_dense_model_is_the_published_one():
    case = step.qwen3_step.case(*step.qwen3_step.shapes[0], dtype=torch.bfloat16, device=torch.device("meta"))
    model = case.make_model()
    assert model.num_parameters() == 1_720_574_976
    products = sum(each.numel() for each in model.parameters() if each.ndim == 2)
    assert case.work.flops == 6 * 8192 * (products + 28 * 4096 * 2048)
