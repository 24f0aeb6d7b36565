"""Plain text that is safe to print, whatever the names in a model hold."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence


def plain(value: object) -> str:
    """One line, with control characters and direction overrides spelled out so that they do nothing."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value))


def plain_lines(value: object) -> str:
    return "\n".join(map(plain, str(value).split("\n")))


def columns(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> str:
    """An aligned table that is never cut or wrapped, so that any name can be copied or searched for."""
    table = [list(headings), *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    aligners = [str.rjust if heading in right else str.ljust for heading in headings]
    return "\n".join(
        "  ".join(
            align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)
        ).rstrip()
        for row in table
    )


def file_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.1f} kB"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds >= 1e-3 else 3}f} ms"


def decibels(sqnr: float) -> str:
    return "exact" if sqnr == math.inf else "not comparable" if math.isnan(sqnr) else f"{sqnr:.1f} dB"
