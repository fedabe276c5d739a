"""Tables that print in a terminal and render in a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape


@dataclass(repr=False)
class Table:
    rows: Sequence[Sequence[object]]  # the first is the heading
    align: str  # a < or a > for each column
    footer: str = ""

    def __repr__(self) -> str:
        from rich.cells import cell_len

        cells = [list(map(str, row)) for row in self.rows]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

        def padded(cell: str, width: int, side: str) -> str:
            gap = " " * (width - cell_len(cell))
            return cell + gap if side == "<" else gap + cell

        lines = ["  ".join(map(padded, row, widths, self.align)).rstrip() for row in cells]
        return "\n".join([*lines, self.footer]).rstrip()

    def _repr_html_(self) -> str:
        def line(row: Sequence[object], tag: str) -> str:
            sides = ("left" if side == "<" else "right" for side in self.align)
            cells = (f'<{tag} style="text-align:{s}">{escape(str(c))}</{tag}>' for c, s in zip(row, sides, strict=True))
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line(row, "td") for row in self.rows[1:])
        return f"<table>{line(self.rows[0], 'th')}{body}</table><p>{escape(self.footer)}</p>"


class Tabular:
    """Prints as its table."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()
