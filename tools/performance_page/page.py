"""Fills in the templates."""

import json
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import jinja2

from arcweld.bench._selection import find_suites

from . import cells, overview, steps, tables
from .cases import Case, load_cases
from .plot import Plot
from .store import SCALING, SUFFIX

RESULTS, PLOT = "docs/results", "docs/performance/steps.png"
_PAGE, _TABLES, _README = "docs/performance.md", "docs/performance/tables.md", "README.md"
_WIDTH = 120
# In the README, the macro of that name in readme.md.jinja writes what lies between the two comments.
_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)


class Pages:
    """`texts` has each page by its path from the checkout's root."""

    def __init__(self, root: Path) -> None:
        files = set((root / RESULTS).glob(f"*{SUFFIX}"))
        scaling_files = {path for path in files if path.stem == SCALING}
        self._stored = load_cases(files - scaling_files)
        measured = [case for case in self._stored if case.ours]
        on_gpus = [case for case in measured if case.run.hardware.device_type == "cuda"]
        scaling = load_cases(scaling_files)
        self._ops = [case for case in on_gpus if not case.is_step]
        self._anchors: dict[str, str] = {}
        all_steps = [case for case in on_gpus if case.is_step]
        self.plot = Plot(all_steps)

        host_time = root / RESULTS / "host_time.json"
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent), undefined=jinja2.StrictUndefined, trim_blocks=True
        )
        environment.filters["wrap"] = _wrap
        environment.globals |= {
            "cells": cells,
            "overview": overview,
            "steps": steps,
            "tables": tables,
            "cases": self._cases,
            "section": self._section,
            "all_suites": list(dict.fromkeys(case.suite for case in self._ops)),
            "links": lambda page: {suite: f"{page}#{anchor}" for suite, anchor in self._anchors.items()},
            "placed": lambda: self._cases(*self._anchors),
            "plain_steps": [case for case in all_steps if "_fp8" not in case.suite],
            "fp8_steps": [case for case in all_steps if "_fp8" in case.suite],
            "on_the_cpu": [case for case in measured if case not in on_gpus],
            "scaling": scaling,
            "runs": [each.run for case in measured + scaling for passes in case.variants.values() for each in passes],
            "host_time": json.loads(host_time.read_text()) if host_time.exists() else None,
        }
        # The tables come first, since the other pages link to their sections.
        self.texts = {
            name: _tidy(environment.get_template(f"{Path(name).name}.jinja").render()) for name in (_TABLES, _PAGE)
        }
        macros = environment.get_template("readme.md.jinja").module
        self.texts[_README] = _GENERATED.sub(
            lambda found: found[1] + _tidy(getattr(macros, found[2])()) + found[3], (root / _README).read_text()
        )

    def _cases(self, *names: str) -> list[Case]:
        """Those of these suites, in that order, with the usual setup first."""
        by_setup = sorted(self._ops, key=cells.setup)
        return [case for name in names for case in by_setup if case.suite == name]

    def _section(self, heading: str, *names: str, family: str = "", caller: Callable[[list[Case]], str]) -> str:
        """The suites' heading, command and text, if any has results. A suite is in the first section that takes it."""
        suites = [*names, *(suite.name for suite in find_suites([family]))] if family else names
        shown = self._cases(*(name for name in dict.fromkeys(suites) if name not in self._anchors))
        if not shown:
            return ""
        own = list(dict.fromkeys(case.suite for case in shown))
        self._anchors |= dict.fromkeys(own, re.sub(r"[^\w -]", "", heading).strip().lower().replace(" ", "-"))
        command = " \\\n    ".join(_wrap(" ".join(["arcweld bench", *own]), _WIDTH - 6).splitlines())
        return f"{heading}\n\n```sh\n{command}\n```\n\n{caller(shown)}\n"

    def warnings(self) -> Iterator[str]:
        for case in self._stored:
            if not case.ours:
                yield f"{case.key}: its peers aren't shown until Arcweld is measured there too"
            for each in (each for name in case.ours for each in case.variants[name] if each.row.status != "ok"):
                yield f"{case.key}: {each.row.variant}: {each.row.status}"


def _wrap(text: str, width: int = _WIDTH) -> str:
    return textwrap.fill(" ".join(text.split()), width, break_on_hyphens=False, break_long_words=False)


def _tidy(text: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"
