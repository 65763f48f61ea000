"""What a suite's author writes stays text wherever it is shown."""

import html
import io
import json
import sys

import pytest
from markdown_it import MarkdownIt
from matplotlib.text import Text

from arcweld.bench import _plots, _results

TEXTS = [
    "$a_b_c$",
    "*x*",
    "<b>",
    "_x_",
    "`x`",
    "[a](b)",
    "a|b",
    "a\\|b\\",
    "&amp;",
    "~~x~~",
    "# x",
    "1. x",
    "- x",
    r"\$",
]


@pytest.fixture
def labelled(saved, tmp_path):
    """The saved file, with `text` as a label, a dimension, a floor, the GPU, a variant and its reason."""

    def write(text):
        document = json.loads(saved.read_text(encoding="utf-8"))
        case = document["cases"][0]
        case["label"] = case["dims"][0] = case["passes"][0]["floor"] = document["hardware"]["name"] = text
        case["passes"][0]["rows"][0] |= {"variant": text, "status": "wrong", "reason": text}
        (tmp_path / "labelled.json").write_text(json.dumps(document))
        return tmp_path / "labelled.json"

    return write


@pytest.mark.parametrize("text", TEXTS)
def test_markdown_renders_it_as_it_was_written(arcweld, labelled, text):
    printed = arcweld("report", labelled(text), "--markdown").out
    page, shown = MarkdownIt().enable(["table", "strikethrough"]).render(printed), html.escape(text)
    assert f"<td>{shown}</td>" in page
    assert f"<strong>made_up {shown}: forward</strong>" in page
    assert f"<li>{shown}: wrong: {shown}</li>" in page
    assert printed.count("$") == printed.count(r"\$")


@pytest.mark.parametrize("options", [[], ["--markdown"]])
def test_control_characters_are_spelt_out(arcweld, labelled, options):
    printed = arcweld("report", labelled("a\nb\x1b[2J"), *options).out
    assert "\x1b" not in printed
    assert "a\nb" not in printed
    assert "x1b" in printed


@pytest.mark.parametrize("text", ["$a_b_c$", "_x"])
def test_plots_draw_it_as_it_was_written(labelled, text):
    report = _results.load(labelled(text))
    figure = _plots._figure(report.cases[:1], report)
    figure.draw_without_rendering()
    drawn = {each._preprocess_math(each.get_text()) for each in figure.findobj(Text)}
    assert not any(is_math for _, is_math in drawn)
    assert {(text, False), (f"floor: {text}", False)} <= drawn
    assert text in [each.get_text().replace("\\", "") for each in figure.legends[0].get_texts()]


@pytest.mark.parametrize("options", [[], ["--markdown"]])
def test_an_ascii_stdout_gets_escapes(arcweld, labelled, monkeypatch, options):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert arcweld("report", labelled("größe"), *options).code == 0
    assert rb"gr\xf6\xdfe" in stdout.buffer.getvalue()
