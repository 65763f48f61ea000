"""Rewrites the page and its plots, and says what each result file gave to them."""

from pathlib import Path

from arcweld.bench._files import replace_file

from .page import Page

DOCS = Path(__file__).parents[2] / "docs"

page = Page(DOCS / "results")
images = {plot.file: plot.draw() for plot in page.plots}
for name, image in images.items():
    replace_file(DOCS / "results" / name, image)
replace_file(DOCS / "performance.md", page.text.encode())
print("\n".join(page.uses()))
