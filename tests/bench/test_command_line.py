import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.usefixtures("known_ceilings")

BRIEFLY = ["--device", "cpu", "--budget", "0.001", "--turn", "0.001", "--min-reps", "2", "--warm"]

SUITE = """
import torch
from arcweld.bench import Case, Suite, Variant, Work

def case(n, dtype, device):
    return Case(inputs={{"x": torch.randn(n, dtype=dtype)}}, forward=Work(flops=n))

def interrupted_at_16(x):
    if len(x) == 16:
        raise KeyboardInterrupt
    return -x

suite = Suite("mine", dims=["n"], shapes=[(8,), (16,)], case=case, reference=lambda x: -x, variants=[{variants}])
"""


@pytest.fixture
def bench(arcweld, tmp_path):
    def run(variants, *options, change=("", "")):
        path = tmp_path / "suite.py"
        path.write_text(SUITE.format(variants=variants).replace(*change), encoding="utf-8")
        return arcweld("bench", path, *BRIEFLY, *options)

    return run


@pytest.mark.parametrize(("forward", "mark"), [("lambda x: x", "WRONG"), ("lambda x: 1 / 0", "ERROR")])
@pytest.mark.parametrize(("peer", "code"), [(False, 1), (True, 0)])
def test_only_a_variant_under_test_fails_the_run(bench, forward, mark, peer, code):
    outcome = bench(f"Variant('planted', {forward}, peer={peer})")
    assert outcome.code == code
    assert outcome.out.count(mark) == 2
    assert ("mine 16, forward: planted" in outcome.err) != peer


def test_missing_peer_is_one_line(bench):
    outcome = bench("Variant('absent', None, peer=True, requires='arcweld_absent_peer')")
    assert outcome.code == 0
    lines = [line for line in outcome.out.splitlines() if "absent" in line]
    assert lines == ["- Left out of mine: absent needs arcweld_absent_peer, which isn't installed"]


def test_options_choose_what_runs(bench, tmp_path):
    options = ["--shape", "5", "--shape", "7", "--dtype", "bf16", "--variant", "b", "--json", tmp_path / "out.json"]
    outcome = bench("Variant('a', lambda x: -x), Variant('b', lambda x: -x, requires='numpy')", *options)
    assert (outcome.code, outcome.err) == (0, "")
    assert "\x1b" not in outcome.out
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["format_version"], saved["complete"], saved["dtype"]) == (1, True, "bfloat16")
    assert {"arcweld", "torch", "numpy"} <= saved["versions"].keys()
    ran = [(case["shape"], row["variant"]) for case in saved["cases"] for row in case["passes"][0]["rows"]]
    assert ran == [([5], "b"), ([7], "b")]


def test_saved_file_prints_what_the_run_printed(bench, arcweld, tmp_path):
    outcome = bench("Variant('nan', lambda x: x * torch.nan, peer=True)", "--json", tmp_path / "out.json")
    assert arcweld("report", tmp_path / "out.json").out == outcome.out


@pytest.mark.parametrize(
    ("variants", "change"),
    [
        ("", ("flops=n", "flops=n / 3, read=n * 0.5625, written=0.5")),
        ("", ("flops=n", "flops=torch.tensor(n), read=torch.tensor(n).numpy().sum()")),
        ("Variant('v', lambda x: exec('raise OSError(chr(0xDC80))'), peer=True)", ("", "")),
    ],
    ids=["fractions", "tensors", "undecodable message"],
)
def test_whatever_is_written_opens(bench, arcweld, tmp_path, variants, change):
    outcome = bench(variants, "--json", tmp_path / "out.json", change=change)
    assert outcome.code == 0
    assert arcweld("report", tmp_path / "out.json") == outcome


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("flops=n)", "flops=n), label=5"), "a case's label must be a string, got 5"),
        (("flops=n)", "flops=n), label=chr(0xDC80)"), "a case's label must be valid Unicode"),
        (("flops=n)", "flops=n), max_abs_error={'output': -1}"), "max_abs_error"),
        (("flops=n", "flops=float('nan')"), "bytes and FLOPs must be finite numbers"),
        (("flops=n", "flops='8'"), "bytes and FLOPs must be finite numbers"),
        (("Work(flops=n)", "n"), "forward must be a Work"),
        (("Variant('v'", "Variant(5"), "a variant's name must be a string, got 5"),
        (('["n"]', "[5]"), "a name in dims or outputs must be a string, got 5"),
        (("(16,)", "(1.5,)"), "as integers, got (1.5,)"),
        (('"mine"', "5"), "a suite's name"),
        (('"mine"', '"a·b"'), "a suite's name"),
    ],
)
def test_a_wrong_type_is_refused_before_measuring(bench, tmp_path, change, cause):
    mark = tmp_path / "measured"
    outcome = bench(f"Variant('v', lambda x: open({str(mark)!r}, 'w').close() or -x)", change=change)
    assert outcome.code in (1, 2)
    assert cause in outcome.out + outcome.err
    assert not mark.exists()


def test_interrupted_run_keeps_what_it_finished(bench, arcweld, tmp_path):
    outcome = bench("Variant('v', interrupted_at_16)", "--json", tmp_path / "out.json")
    assert outcome.code == 130
    printed = arcweld("report", tmp_path / "out.json").out
    assert "mine n = 8" in printed
    assert "mine n = 16" not in printed
    assert "interrupted" in printed


def test_failed_write_leaves_the_old_file_whole(bench, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    (tmp_path / "out.json").write_text("old")
    outcome = bench("", "--json", tmp_path / "out.json")
    assert (outcome.code, outcome.err) == (2, f"arcweld: can't write {tmp_path}/out.json: No space left on device\n")
    assert "mine n = 8" in outcome.out
    assert (tmp_path / "out.json").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"out.json", "suite.py"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nope"], "unknown suite 'nope'"),
        (["nope.py"], "no suite file nope.py"),
        (["broken.py"], "can't load broken.py: SyntaxError"),
        (["empty.py"], "empty.py defines no arcweld.bench.Suite"),
        (["linear_logp", "--shape", "1,2"], "bad shape '1,2': linear_logp takes N,H,V"),
        (["linear_logp", "--shape", "1,0,2"], "bad shape '1,0,2'"),
        (["linear_logp", "--shape", "1,2.5,2"], "bad shape '1,2.5,2'"),
        (["linear_logp", "--variant", "nope"], "unknown variant 'nope'"),
        (["linear_logp", "--variant", "liger", "--device", "cpu"], "nothing to run: linear_logp: liger runs only on"),
        (["--dtype", "int8"], "unknown dtype 'int8'"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--budget", "nan"], "--budget must be a positive number"),
        (["--json", "nope/out.json"], "can't write nope/out.json"),
        (["--json", "."], "can't write ."),
        (["--plot", "empty.py/plots"], "can't write plots to empty.py/plots"),
    ],
)
def test_bad_input_gets_one_line(arcweld, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("def")
    (tmp_path / "empty.py").touch()
    outcome = arcweld("bench", *arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err.startswith(f"arcweld: {cause}")
    assert outcome.err.count("\n") == 1


def test_list(arcweld):
    outcome = arcweld("bench", "--list")
    assert outcome.code == 0
    assert "linear_logp\n- --shape N,H,V: " in outcome.out


def test_info_names_each_back_end():
    printed = subprocess.run([sys.executable, "-m", "arcweld", "info"], capture_output=True, text=True, check=True)
    assert printed.stdout.startswith("arcweld ")
    assert "cpu back end" in printed.stdout
