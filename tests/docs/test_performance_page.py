"""docs/performance.md is what its generator makes, and the generator shows only current figures."""

import copy
import importlib
import json
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image

from arcweld import _cli

ROOT = Path(__file__).parents[2]
SAMPLE = json.loads((ROOT / "tests/bench/results_v1.json").read_text())


@pytest.fixture
def make_page(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("performance_page.page").Page


@pytest.fixture
def save(tmp_path):
    """Saves a run of `linear_logp` in which each variant takes so many milliseconds, at each token count."""

    def save(name, day, tokens, milliseconds, gpu="A GPU", **options):
        report = copy.deepcopy(SAMPLE) | {"started": f"2026-01-0{day}T00:00:00+00:00", "dtype": "bfloat16"} | options
        report["hardware"] |= {"name": gpu, "device_type": "cuda", "backend": "hopper"}
        model = report["cases"][0]["passes"][0]
        timing = next(row["timing"] for row in model["rows"] if row["timing"])
        rows = [
            {
                "variant": variant,
                "peer": not variant.startswith("arcweld"),
                "status": "ok",
                "timing": timing | {"seconds": timing["seconds"] | {"median": time / 1e3}},
            }
            for variant, time in milliseconds.items()
        ]
        case = {"suite": "linear_logp", "dims": ["N", "H", "V"], "label": "", "passes": [model | {"rows": rows}]}
        report["cases"] = [case | {"shape": [count, 64, 512]} for count in tokens]
        (tmp_path / name).write_text(json.dumps(report))

    return save


def times(page):
    return {word for word in ("111", "222", "333", "444") if f"{word} ms" in page.text}


def test_the_committed_page_is_current(make_page):
    page = make_page(ROOT / "docs/results")
    assert (ROOT / "docs/performance.md").read_text() == page.text, "run `make performance-page`"
    images = {path.name: Image.open(path).info.get("results") for path in (ROOT / "docs/results").glob("*.png")}
    assert images == {plot.file: plot.digest for plot in page.plots}
    assert page.unshown() == []
    assert [use for use in page.uses() if ": nothing" in use] == []


def test_a_newer_run_replaces_all_of_ours_and_keeps_the_peers(make_page, save, tmp_path):
    save("b.json", 1, [8, 16], {"arcweld": 111, "arcweld-keep": 222, "eager": 333})
    save("a.json", 2, [8], {"arcweld": 444})
    page = make_page(tmp_path)
    assert times(page) == {"333", "444"}
    assert "# b.json, for the peers" in page.text


def test_runs_of_other_shapes_and_studies_replace_nothing(make_page, save, tmp_path):
    save("a.json", 1, [8], {"arcweld": 111})
    save("b.json", 2, [16], {"arcweld": 222})
    save("c.json", 3, [8], {"arcweld": 333}, dtype="float16")
    save("scaling.json", 4, [8, 80], {"arcweld": 444})
    assert times(make_page(tmp_path)) == {"111", "222", "333", "444"}


def test_a_peer_on_other_hardware_is_no_peer(make_page, save, tmp_path):
    save("a.json", 1, [8], {"arcweld": 111, "eager": 222})
    save("b.json", 2, [8], {"arcweld": 333}, gpu="Another GPU")
    page = make_page(tmp_path)
    assert times(page) == {"111", "222", "333"}
    (row,) = (line for line in page.text.splitlines() if "333 ms" in line)
    assert "Another GPU" in row
    assert page.text.count("222 ms") == 1


def test_a_command_on_the_page_repeats_its_run(make_page, save, tmp_path, monkeypatch):
    settings = {"budget_seconds": 0.25, "least_repetitions": 7, "turn_seconds": 0.5, "warm_cache": True}
    save("a.json", 1, [8, 16], {"arcweld": 111, "eager": 222}, dtype="float16", settings=settings)
    command = make_page(tmp_path).text.partition("\narcweld bench ")[2].partition("```")[0].replace("\\\n", "")

    def run(selection, _clock, dtype, chosen, *_):
        jobs = [(job.suite.name, job.shape, [each.name for each in job.variants]) for job in selection.jobs]
        assert jobs == [("linear_logp", (count, 64, 512), ["arcweld", "eager"]) for count in (8, 16)]
        assert (dtype, chosen.model_dump(exclude={"max_autotune"})) == (torch.float16, settings)
        raise SystemExit("ran")

    monkeypatch.setattr(_cli._run, "run", run)
    with pytest.raises(SystemExit, match="ran"):
        _cli.main(["bench", *shlex.split(command), "--device", "cpu"])
