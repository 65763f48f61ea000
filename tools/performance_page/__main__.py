"""Takes runs into docs/results/, and rewrites the pages and the plot."""

import argparse
from pathlib import Path

from arcweld.bench import _results
from arcweld.bench._errors import UsageError
from arcweld.bench._files import replace_file

from . import store
from .page import PLOT, RESULTS, Pages

ROOT = Path(__file__).parents[2]

parser = argparse.ArgumentParser(prog="python -m tools.performance_page", description=__doc__)
parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="a run saved by `arcweld bench --json`")
parser.add_argument("--scaling", action="store_true", help="the runs hold pairs of shapes for 'Ten times the tokens'")
options = parser.parse_args()

try:
    runs = [run for path in options.files for run in _results.load_runs(path)]
    for run in sorted(runs, key=lambda run: run.started):
        print(*store.add(run, ROOT / RESULTS, is_scaling=options.scaling), sep="\n")
    pages = Pages(ROOT)
    replace_file(ROOT / PLOT, pages.plot.draw())
    for name, text in pages.texts.items():
        replace_file(ROOT / name, text.encode())
except UsageError as error:
    parser.error(str(error))
for line in pages.warnings():
    print(f"warning: {line}")
