"""Result files that earlier releases wrote open whole."""

import json
from pathlib import Path

import matplotlib.image
import pytest

from arcweld.bench import _results

FILES = sorted((Path(__file__).parents[1] / "stored").glob("*/results.json"))
pytestmark = pytest.mark.parametrize("path", FILES, ids=lambda path: path.parent.name)


def test_every_field_is_read(path):
    assert json.loads(_results.load(path).model_dump_json(exclude_unset=True)) == json.loads(path.read_bytes())


def test_report_plots_and_compare_show_every_row(arcweld, path, tmp_path):
    cases = json.loads(path.read_bytes())["cases"]
    variants = [row["variant"] for case in cases for result in case["passes"] for row in result["rows"]]
    report = arcweld("report", path, "--markdown", "--plot", tmp_path)
    assert (report.code, report.err) == (0, "")
    assert all(report.out.count(f"\n| {name} | ") >= variants.count(name) for name in variants)
    assert all(matplotlib.image.imread(tmp_path / f"{case['suite']}.png").std() > 0 for case in cases)
    comparison = arcweld("compare", path, path, "--fail-on-regression")
    assert comparison.code == 0
    assert f"Rows within noise: {len(variants)} of {len(variants)}." in comparison.out
