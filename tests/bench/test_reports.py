import json

import matplotlib.image
import pytest

from arcweld.bench import Work
from arcweld.bench._metrics import bandwidth_ceiling
from bench.planted import CEILINGS


def cells(printed, variant):
    """The variant's first row in a Markdown report."""
    line = next(line for line in printed.splitlines() if line.startswith(f"| {variant} |"))
    return line.strip("| ").split(" | ")[1:]


@pytest.fixture
def edited(saved, tmp_path):
    """A copy of the saved file, changed by `edit(document, first pass's rows by variant)`."""

    def write(edit):
        document = json.loads(saved.read_text(encoding="utf-8"))
        edit(document, {row["variant"]: row for row in document["cases"][0]["passes"][0]["rows"]})
        path = tmp_path / "edited.json"
        path.write_text(json.dumps(document))
        return path

    return write


def slow_down(variant, factor, *, floor_too=False, spread=0.005):
    def edit(document, rows):
        timing = rows[variant]["timing"]
        for name in ["seconds", "floor_seconds" if floor_too else "floor_ratio"]:
            timing[name] |= {"median": timing[name]["median"] * factor, "spread": spread}

    return edit


def test_version_1_file_gives_every_figure(arcweld, saved):
    printed = arcweld("report", saved, "--markdown").out
    # 1 GB and 1 TFLOP in 2 ms. The faster variant is wrong, so the speed-up is over the one at 5 ms.
    assert cells(printed, "ours") == ["2.00 ms", "0.5", "1.25", "2.50", "500", "25 (20)", "500", "80 (50)", "4.00"]
    assert cells(printed, "cheat")[0:4:3] == ["500 µs!", "WRONG"]
    assert cells(printed, "greedy")[0] == "OOM"
    assert "doing less than the stated work: cheat\n" in printed
    assert "includes launch overhead: eager\n" in printed
    assert "the clock ran at 1500 MHz, of 2000" in printed
    assert "| ours | 1.0e-06 | 2.0e-03 | 3.0e-05 |" in printed


def test_rate_above_the_measured_ceiling_is_flagged_on_an_unknown_card(arcweld, edited):
    printed = arcweld("report", edited(lambda document, _: document["hardware"].pop("datasheet")), "--markdown").out
    assert (cells(printed, "ours")[0], cells(printed, "cheat")[0]) == ("2.00 ms", "500 µs!")


def test_tables_fit_100_columns(arcweld, saved):
    lines = arcweld("report", saved).out.splitlines()
    assert max(map(len, lines)) <= 100
    assert next(line for line in lines if line.startswith("ours")).endswith("80 (50)  4.00")


@pytest.mark.parametrize(("read", "written", "ceiling"), [(1000, 1000, 1e9), (1000, 4, 2e9), (0, 1000, 4e9)])
def test_ceiling_follows_the_direction_of_the_traffic(read, written, ceiling):
    assert bandwidth_ceiling(Work(read=read, written=written), CEILINGS) == ceiling


def test_plot(arcweld, saved, tmp_path):
    assert arcweld("report", saved, "--plot", tmp_path / "new" / "plots").code == 0
    assert matplotlib.image.imread(tmp_path / "new" / "plots" / "made_up.png").std() > 0


@pytest.mark.parametrize(
    ("edit", "shown", "regressed"),
    [
        pytest.param(slow_down("ours", 1.02), "Rows within noise: 6 of 6", False, id="under the threshold"),
        pytest.param(slow_down("ours", 1.1, spread=0.08), "Rows within noise: 6 of 6", False, id="noisy"),
        pytest.param(slow_down("ours", 1.1), "+10.0% REGRESSION", True, id="slower"),
        pytest.param(slow_down("ours", 0.8), "-20.0%", False, id="faster"),
        pytest.param(slow_down("ours", 1.1, floor_too=True), "+10.0%", False, id="slower machine"),
        pytest.param(slow_down("eager", 1.1), "+10.0%", False, id="slower peer"),
        pytest.param(lambda _, rows: rows["ours"].update(status="wrong"), "broke REGRESSION", True, id="wrong"),
        pytest.param(lambda _, rows: rows["ours"].update(peak_bytes=9 << 20), "+5 REGRESSION", True, id="memory"),
        pytest.param(
            lambda _, rows: rows["eager"].update(variant="new"), "Only in the old file", False, id="peer gone"
        ),
        pytest.param(lambda _, rows: rows["ours"].update(variant="new"), "gone REGRESSION", True, id="renamed"),
        pytest.param(lambda document, _: document["cases"][0]["passes"].pop(), "gone REGRESSION", True, id="pass gone"),
        pytest.param(
            lambda _, rows: rows["ours"].update(status="wrong", peer=True), "broke REGRESSION", True, id="now a peer"
        ),
    ],
)
def test_compare(arcweld, saved, edited, edit, shown, regressed):
    outcome = arcweld("compare", saved, edited(edit), "--fail-on-regression")
    assert shown in outcome.out
    assert (outcome.code, outcome.err) == (int(regressed), "")
    assert arcweld("compare", saved, edited(edit)).code == 0


def test_compare_fails_when_every_variant_is_renamed(arcweld, saved, edited):
    def rename(document, _):
        for row in (row for case in document["cases"] for result in case["passes"] for row in result["rows"]):
            row["variant"] += "2"

    assert arcweld("compare", saved, edited(rename), "--fail-on-regression").code == 1


def test_compare_fails_when_a_case_is_gone(arcweld, saved, edited):
    longer = edited(lambda document, _: document["cases"].append(document["cases"][0] | {"suite": "other"}))
    assert arcweld("compare", longer, saved, "--fail-on-regression").code == 1
    assert arcweld("compare", saved, longer, "--fail-on-regression").code == 0


def test_saved_fractional_work_opens(arcweld, saved, edited):
    def add_a_quarter(document, _):
        document["cases"][0]["passes"][0]["work"]["flops"] += 0.25

    assert arcweld("report", edited(add_a_quarter)) == arcweld("report", saved)


def test_compare_warns_of_other_hardware(arcweld, saved, edited):
    outcome = arcweld("compare", saved, edited(lambda document, _: document["hardware"].update(name="Another")))
    assert outcome.code == 0
    assert outcome.err.startswith("arcweld: warning: the hardware differs")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda document, _: document.update(format_version=2), "has format version 2"),
        (lambda document, _: document.clear(), "is not a result file"),
        (lambda document, _: document.pop("ceilings"), "is damaged: ceilings: Field required"),
        (lambda _, rows: rows["ours"]["timing"]["seconds"].update(median=0), "rows.0.timing.seconds.median"),
        (lambda document, _: document["cases"][0].update(passes=[]), "is damaged: cases.0.passes"),
        (lambda document, _: document["cases"][0].update(suite="../up"), "is damaged: cases.0.suite"),
        (lambda document, _: document.update(dtype="float16"), "nothing to compare"),
        (lambda document, _: document.update(cases=[]), "nothing to compare"),
    ],
)
def test_unusable_file_gets_one_line(arcweld, saved, edited, edit, cause):
    outcome = arcweld("compare", saved, edited(edit))
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"format_version": 1, "ca', "not valid JSON"), (b"\x89PNG", "not valid JSON"), (None, "can't read")],
)
def test_unreadable_file_gets_one_line(arcweld, tmp_path, content, cause):
    if content:
        (tmp_path / "file").write_bytes(content)
    outcome = arcweld("report", tmp_path / "file")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert cause in outcome.err
