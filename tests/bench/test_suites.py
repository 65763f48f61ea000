import math
from pathlib import Path
from unittest import mock

import pytest
import torch

from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work, _chunks, _peers, _results, _run
from arcweld.bench._selection import find_suites, parse_shape
from arcweld.bench._suites import head, linear_attention, loss

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("bench_*.py"))
SOURCES = [*(suite.name for suite in find_suites([]) if isinstance(suite, Suite)), *map(str, EXAMPLES)]
CPU = {"dtype": torch.float32, "device": torch.device("cpu")}


@pytest.fixture(scope="module")
def _ceilings_measured_once():
    measure, measured = _run.measure_ceilings, {}

    def remembered(clock, dtype, turn_seconds):
        if (key := (clock.device, dtype)) not in measured:
            measured[key] = measure(clock, dtype, turn_seconds)
        return measured[key]

    with mock.patch.object(_run, "measure_ceilings", remembered):
        yield


def tiny_shape(suite, device):
    most = {"E": 8, "H": 64, "F": 64, "heads": 4, "kv_heads": 2, "value_heads": 4} if device == "cpu" else {}
    return [min(size, most.get(dim, 192)) for dim, size in zip(suite.dims, suite.shapes[0], strict=True)]


@pytest.mark.usefixtures("_ceilings_measured_once")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: Path(source).stem)
def test_suite_runs_at_a_tiny_shape(arcweld, tmp_path, source, device):
    (suite,) = find_suites([source])
    shape = [f"--shape={','.join(map(str, tiny_shape(suite, device)))}"] if suite.dims else []
    options = ["--device", device, "--budget", 0.001, "--turn", 0.001, "--min-reps", 2, "--json", tmp_path / "out.json"]
    # Tracing is what the runner has to get right. Generating code would add a minute.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        outcome = arcweld("bench", source, *shape, *options)
    assert outcome.code == 0, outcome.out
    rows = [row for result in _results.load(tmp_path / "out.json").cases[0].passes for row in result.rows]
    third_party = {variant.name for variant in suite.variants if variant.requires}
    assert {row.status for row in rows if row.variant not in third_party} == {"ok"}, outcome.out


def test_head_logits_have_a_deviation_of_three():
    torch.manual_seed(0)
    inputs = head.make_case(128, 256, 1000, **CPU).inputs
    assert (inputs["hidden"] @ inputs["weight"].T).std().item() == pytest.approx(3, rel=0.03)


def test_head_floor_pads_the_vocabulary_with_real_rows():
    inputs = head.make_case(4, 8, 129, **CPU).inputs
    padded = head.pad_vocabulary(**inputs)
    assert padded["logits"].shape == (4, 192)
    assert torch.equal(padded["weight"][:129], inputs["weight"])
    assert padded["weight"][129:].all()


def test_head_with_half_ignored_is_timed_against_none_ignored():
    suite = head.linear_logp_half_ignored
    case, whole = suite.case(64, 8, 50, **CPU), head.make_case(64, 8, 50, **CPU)
    assert (case.inputs["target"] == head.IGNORED).sum() == 32
    assert 2 * case.forward.flops == whole.forward.flops
    assert suite.floor.prepare(**case.inputs)["target"].min() >= 0


def test_every_peer_with_a_faster_setting_also_runs_at_it():
    for suite in find_suites([]):
        names = {variant.name for variant in suite.variants}
        if "compile" in names and isinstance(suite, Suite):
            assert "compile-tuned" in names, suite.name
    for suite in find_suites(["linear_logp", "linear_cross_entropy", "mlp", "moe_mlp", "step"]):
        assert {"compile", "liger", "liger-tuned"} <= {variant.name for variant in suite.variants}, suite.name


@pytest.mark.parametrize(("tokens", "width", "chunks"), [(512, 2048, 1), (4096, 2048, 1), (16384, 4096, 4)])
def test_tuned_liger_takes_large_chunks(tokens, width, chunks):
    bound = _peers.chunk_mem_const(tokens, torch.empty(151936, width, device="meta"))
    assert math.ceil(151936 / (bound * width)) == chunks


def test_grpo_case_clips_few_tokens():
    torch.manual_seed(0)
    assert reference.grpo_loss(**loss.grpo_case(512, 100, **CPU).inputs).clip_fraction < 0.01


def test_the_delta_rules_truth_is_the_recurrence():
    case = linear_attention.gdn_chunked.case(1, 600, 1, 2, 8, 4, **CPU)
    inputs = {name: tensor.detach().double().requires_grad_() for name, tensor in case.inputs.items()}
    outs = linear_attention.gdn_chunked.reference(**inputs), reference.gdn_chunked(**inputs).out
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out, [*inputs.values()], case.upstream.double()) for out in outs))


def test_head_truth_is_the_same_in_chunks(monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK_LOGITS", 3 * 50)
    case = head.make_case(10, 8, 50, dtype=torch.float64, device=torch.device("cpu"))
    leaves = case.inputs["hidden"], case.inputs["weight"]
    chunked, whole = head.reference_logp(**case.inputs), reference.linear_logp(**case.inputs)
    torch.testing.assert_close(chunked, whole)
    torch.testing.assert_close(
        *(torch.autograd.grad(logp, leaves, case.upstream.double()) for logp in (chunked, whole))
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"variants": [Variant("a", abs), Variant("a", abs)]}, "distinct names"),
        ({"variants": [Variant("reference", abs)]}, "distinct names"),
        ({"shapes": [(1, 2)]}, "shapes of the form n"),
        ({"shapes": []}, "at least one shape"),
        ({"name": "a/b"}, "a suite's name"),
    ],
)
def test_bad_suite_is_refused(change, cause):
    good = {"name": "s", "dims": ["n"], "shapes": [(1,)], "case": Case, "reference": math.sin, "variants": []}
    with pytest.raises(ValueError, match=cause):
        Suite(**good | change)


def test_backward_needs_an_upstream_gradient():
    with pytest.raises(ValueError, match="both forward_backward and upstream"):
        Case(inputs={}, forward=Work(), forward_backward=Work())


def test_every_listed_shape_can_be_asked_for():
    for suite in find_suites([]):
        for shape in filter(None, suite.shapes):
            assert parse_shape(",".join(map(str, shape)), suite) == tuple(shape)
