"""Prints tables for a terminal or as Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from arcweld.bench._text import markdown_block, markdown_inline, printable

_REDIRECTED_WIDTH = 100


@dataclass(frozen=True)
class Section:
    """A title, a table whose first `text_columns` hold words and the rest figures, and notes. Any may be empty."""

    title: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    text_columns: int = 1


class Printer:
    def __init__(self, *, markdown: bool = False) -> None:
        self._markdown = markdown
        self._console = Console(markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = _REDIRECTED_WIDTH

    def show(self, *sections: Section) -> None:
        for section in sections:
            if self._markdown:
                self._console.out(_as_markdown(section))
            else:
                self._show_plain(section)

    def _show_plain(self, section: Section) -> None:
        self._console.print(printable(section.title), style="bold", soft_wrap=True)
        if section.rows:
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
            for index, column in enumerate(section.columns):
                is_text = index < section.text_columns
                table.add_column(printable(column), justify="left" if is_text else "right", overflow="fold")
            for row in section.rows:
                table.add_row(*map(printable, row))
            self._console.print(table)
        for note in section.notes:
            self._console.print(f"- {printable(note)}", soft_wrap=True)
        self._console.print()


def _as_markdown(section: Section) -> str:
    blocks = [f"**{markdown_inline(section.title)}**"]
    if section.rows:
        alignment = ["---" if index < section.text_columns else "---:" for index in range(len(section.columns))]
        lines = [map(markdown_inline, row) for row in (section.columns, alignment, *section.rows)]
        blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    if section.notes:
        blocks.append("\n".join(f"- {markdown_block(note)}" for note in section.notes))
    return "\n\n".join(blocks) + "\n"
