"""The steps' plot: Arcweld's time and memory beside the fastest peer's."""

import hashlib
import io
import math
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from . import cells, steps
from .cases import Case, Measurement

DIGEST_KEY = "results"
_DOTS_AN_INCH = 100
_COLORS = 64
_OURS, _PEER = "#1565c0", "#b0b7bf"
_BAR = 0.38


class _Bars(NamedTuple):
    """Each pair is Arcweld's and the peer's."""

    title: str
    peer: str
    speed_up: str
    floor: float
    milliseconds: tuple[float, float]
    gibibytes: tuple[float, float]


def _bars(duel: steps.Duel) -> _Bars:
    def milliseconds(of: Measurement) -> float:
        return 1e3 * (cells.right_seconds(of) or math.nan)

    def gibibytes(of: Measurement) -> float:
        return (of.row.peak_bytes or math.nan) / 2**30

    timing = duel.ours.row.timing
    return _Bars(
        steps.title(duel.case),
        cells.variant_name(duel.peer.row.variant).replace("`", "") + ("*" if cells.apart(duel.ours, duel.peer) else ""),
        f"{duel.speed_up:.2f}×",
        1e3 * timing.floor_seconds.median if timing and timing.floor_seconds else math.nan,
        (milliseconds(duel.ours), milliseconds(duel.peer)),
        (gibibytes(duel.ours), gibibytes(duel.peer)),
    )


class Plot:
    """`digest` is of the figures, and is saved in the image: its pixels differ between releases of matplotlib."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._rows = [_bars(duel) for duel in steps.duels(cases)]
        self.digest = hashlib.sha256(repr(self._rows).encode()).hexdigest()

    def draw(self) -> bytes:
        full, small, info = io.BytesIO(), io.BytesIO(), PngImagePlugin.PngInfo()
        self._figure().savefig(full, format="png", dpi=_DOTS_AN_INCH)
        info.add_text(DIGEST_KEY, self.digest)
        image = Image.open(full).convert("RGB").quantize(_COLORS, Image.Quantize.FASTOCTREE)
        image.save(small, "png", optimize=True, pnginfo=info)
        return small.getvalue()

    def _figure(self) -> Figure:
        rows = self._rows
        figure = Figure(figsize=(10, 1 + 0.42 * len(rows)), layout="constrained")
        time, memory = figure.subplots(1, 2, sharey=True, width_ratios=(5, 2))
        above, below = ([index + shift for index in range(len(rows))] for shift in (-_BAR / 2, _BAR / 2))
        ours = time.barh(above, [row.milliseconds[0] for row in rows], _BAR, color=_OURS, label="Arcweld")
        peers = time.barh(below, [row.milliseconds[1] for row in rows], _BAR, color=_PEER, label="The fastest peer")
        (floors,) = time.plot([row.floor for row in rows], above, "|", color="orange", markeredgewidth=2, label="Floor")
        time.bar_label(ours, [row.speed_up for row in rows], padding=3, color=_OURS, fontsize=9, fontweight="bold")
        time.bar_label(peers, [row.peer for row in rows], padding=3, color="dimgray", fontsize=8)
        time.set_yticks(range(len(rows)), [row.title for row in rows], fontsize=9)
        time.margins(x=0.22, y=0.02)
        time.invert_yaxis()
        memory.barh(above, [row.gibibytes[0] for row in rows], _BAR, color=_OURS)
        memory.barh(below, [row.gibibytes[1] for row in rows], _BAR, color=_PEER)
        for axes, title in ((time, "A training step, in ms"), (memory, "Peak memory, in GiB")):
            axes.set_title(title, fontsize=11)
            axes.tick_params(left=False)
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(handles=[ours, peers, floors], loc="outside lower center", ncols=3, frameon=False)
        return figure
