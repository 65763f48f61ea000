"""The benchmark's own plot of a suite, from the rows that the page shows."""

import hashlib
import io
from collections.abc import Sequence

from PIL import Image, PngImagePlugin

from arcweld.bench._plots import _figure
from arcweld.bench._results import CaseResult

from .results import Case

DIGEST_KEY = "results"
_DOTS_AN_INCH = 90
_COLORS = 64


class Plot:
    """`digest` is of the rows, and is saved in the image: its pixels differ between releases of matplotlib."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.file = f"{cases[0].suite}.png"
        self._report = cases[0].run.report
        self._cases = [_merged(case) for case in cases if case.run.report.dtype == self._report.dtype]
        rows = "".join(case.model_dump_json(exclude_defaults=True) for case in self._cases)
        self.digest = hashlib.sha256(rows.encode()).hexdigest()

    def draw(self) -> bytes:
        full, small, info = io.BytesIO(), io.BytesIO(), PngImagePlugin.PngInfo()
        _figure(self._cases, self._report).savefig(full, format="png", dpi=_DOTS_AN_INCH)
        info.add_text(DIGEST_KEY, self.digest)
        image = Image.open(full).convert("RGB").quantize(_COLORS, Image.Quantize.FASTOCTREE)
        image.save(small, "png", optimize=True, pnginfo=info)
        return small.getvalue()


def _merged(case: Case) -> CaseResult:
    shown = [each for passes in case.variants.values() for each in passes]
    passes = [
        result.model_copy(update={"rows": [each.row for each in shown if each.result.name == result.name]})
        for result in case.source.passes
    ]
    return case.source.model_copy(update={"passes": passes})
