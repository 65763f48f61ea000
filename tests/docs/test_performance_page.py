"""The generated pages are current, and a run that is published replaces only its own rows."""

import copy
import importlib
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from arcweld import _cli
from arcweld.bench import _results
from arcweld.bench._selection import find_suites

ROOT = Path(__file__).parents[2]
SAMPLE = json.loads((ROOT / "tests/bench/results_v1.json").read_text())
H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
PAGE, TABLES = "docs/performance.md", "docs/performance/tables.md"


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    for name in ("page", "store"):
        importlib.import_module(f"performance_page.{name}")
    return importlib.import_module("performance_page")


@pytest.fixture
def publish(tool, tmp_path):
    """Takes a run in which each variant takes so many milliseconds, and returns the pages."""
    (tmp_path / "docs/results").mkdir(parents=True)
    shutil.copy(ROOT / "README.md", tmp_path)

    def publish(
        day, milliseconds, *, suite="linear_logp", sizes=(8,), gpu=H100, backend="hopper", note=None, **options
    ):
        (found,) = find_suites([suite])
        run = copy.deepcopy(SAMPLE) | {"started": f"2026-01-0{day}T00:00:00+00:00", "dtype": "bfloat16"} | options
        run["hardware"] |= {"name": gpu, "device_type": "cuda", "backend": backend}
        model = run["cases"][0]["passes"][0]
        timing = next(row["timing"] for row in model["rows"] if row["timing"])
        rows = [
            {"variant": variant, "peer": not variant.startswith("arcweld"), "status": "ok" if time else "error"}
            | {"reason": note}
            | ({"timing": timing | {"seconds": timing["seconds"] | {"median": time / 1e3}}} if time else {})
            for variant, time in milliseconds.items()
        ]
        result = model | {"rows": rows} | ({"name": "training step", "tokens": 8} if "_step" in suite else {})
        case = {"suite": suite, "dims": list(found.dims), "label": "", "passes": [result]}
        run["cases"] = [case | {"shape": [size, *found.shapes[0][1:]]} for size in sizes]
        tool.store.add(_results.Report.model_validate(run), tmp_path / "docs/results")
        return tool.page.Pages(tmp_path)

    return publish


def times(pages):
    return {time for time in (111, 222, 333, 444) if f"{time} ms" in pages.texts[TABLES]}


def row_with(text, word):
    (row,) = (line for line in text.splitlines() if line.startswith("|") and word in line)
    return row


def test_the_committed_pages_are_current(tool):
    pages = tool.page.Pages(ROOT)
    for name, text in pages.texts.items():
        assert (ROOT / name).read_text() == text, "run `make performance-page`"
    assert Image.open(ROOT / tool.page.PLOT).info["results"] == pages.plot.digest


def test_each_suite_has_one_file_with_no_superseded_row(tool):
    for path in (ROOT / "docs/results").glob("*.jsonl"):
        cases = [(run, case) for run in _results.load_runs(path) for case in run.cases]
        rows = [(tool.store.key_of(run, case), row.variant) for run, case in cases for row in case.passes[0].rows]
        assert len(rows) == len(set(rows))
        assert path.stem == tool.store.SCALING or {case.suite for _, case in cases} == {path.stem}
    assert [path.name for path in (ROOT / "docs/results").glob("*.json")] == ["host_time.json"]


def test_a_run_replaces_only_the_rows_that_it_repeats(publish):
    publish(1, {"arcweld": 111, "eager": 222})
    publish(2, {"arcweld": 333}, sizes=[16])
    assert times(publish(3, {"arcweld": 444})) == {222, 333, 444}


def test_a_run_with_no_row_left_leaves_the_file(publish, tmp_path):
    publish(1, {"arcweld": 111})
    publish(2, {"arcweld": 222})
    assert times(publish(2, {"arcweld": 222})) == {222}
    assert len(_results.load_runs(tmp_path / "docs/results/linear_logp.jsonl")) == 1


@pytest.mark.parametrize(("gpu", "expected"), [(H100, {222}), (H200, {111, 222})])
def test_an_older_run_replaces_nothing(publish, gpu, expected):
    publish(2, {"arcweld": 222})
    assert times(publish(1, {"arcweld": 111}, gpu=gpu)) == expected


@pytest.mark.parametrize("other", [{"dtype": "float16"}, {"gpu": "NVIDIA L4", "backend": "portable"}])
def test_another_dtype_or_back_end_replaces_nothing(publish, other):
    publish(1, {"arcweld": 111})
    assert times(publish(2, {"arcweld": 222}, **other)) == {111, 222}


def test_a_case_on_another_gpu_goes_only_as_a_whole(publish):
    publish(1, {"arcweld": 111, "eager": 222})
    pages = publish(2, {"arcweld": 333}, gpu=H200)
    assert times(pages) == {111, 222, 333}
    assert "H200" in row_with(pages.texts[TABLES], "333 ms")
    assert "2.00" in row_with(pages.texts[PAGE], "`linear_logp`")
    assert times(publish(3, {"arcweld": 333, "eager": 444}, gpu=H200)) == {333, 444}


def test_a_speed_up_between_two_runs_is_marked(publish):
    pages = publish(1, {"arcweld": 200, "compile": 400}, suite="qwen3_step")
    assert all(row_with(pages.texts[name], "Qwen3-1.7B").endswith("| 2.00 |") for name in (PAGE, "README.md"))
    pages = publish(2, {"arcweld": 100}, suite="qwen3_step")
    assert all(row_with(pages.texts[name], "Qwen3-1.7B").endswith("| 4.00\\* |") for name in (PAGE, "README.md"))


def test_the_headline_names_a_lost_step_and_leaves_out_one_with_no_rival(publish):
    publish(1, {"arcweld": 100, "compile": 150}, suite="qwen3_step")
    publish(1, {"arcweld": 100, "plain": 900}, suite="qwen2_step")
    headline = " ".join(publish(1, {"arcweld": 100, "liger": 50}, suite="llama_step").texts["README.md"].split())
    assert "In 1 of 2 training steps, it is **1.50 times" in headline
    assert "slower on Llama 3.2 3B, 8 × 3000 (0.50 times that peer's speed)" in headline


def test_the_runners_note_on_a_step_is_shown(publish):
    publish(1, {"arcweld": 100}, suite="qwen3_step")
    pages = publish(2, {"plain": 200}, suite="qwen3_step", note="its kernel is another's")
    assert "- Qwen3-1.7B, 8 × 4096: in Plain, its kernel is another's." in pages.texts[PAGE]


def test_peers_alone_and_failures_are_warned_of(publish):
    publish(1, {"compile": 111}, suite="qwen3_step")
    pages = publish(1, {"arcweld": None, "compile": 222}, suite="llama_step")
    assert times(pages) == {222}
    alone, failure = pages.warnings()
    assert alone.startswith("qwen3_step")
    assert failure.endswith("arcweld: error")


def test_every_suite_has_a_place_in_the_tables(publish, tool, monkeypatch, tmp_path):
    names = [suite.name for suite in find_suites([]) if suite.dims]
    with monkeypatch.context() as patch:
        patch.setattr(tool.page, "Pages", lambda _: None)
        for name in names:
            publish(1, {"arcweld": 111, "eager": 222}, suite=name)
    pages = tool.page.Pages(tmp_path)
    assert set(names) - set(pages.texts[TABLES].replace("`", " ").split()) == set()
    assert pages.plot.draw().startswith(b"\x89PNG")


def test_the_command_line_prints_every_run_of_a_suite(publish, tmp_path, capsys):
    publish(1, {"eager": 111})
    publish(2, {"arcweld": 222})
    path = str(tmp_path / "docs/results/linear_logp.jsonl")
    with pytest.raises(SystemExit, match="0"):
        _cli.main(["report", path])
    printed = capsys.readouterr().out
    assert "111 ms" in printed
    assert "222 ms" in printed
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["compare", path, path])
    assert "holds 2 runs" in capsys.readouterr().err
