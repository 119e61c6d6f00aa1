"""Format the collectives around a mismatch as a table, with one column for each set of ranks that agree."""

from ddprepro.check.hangs.collective_matching import Mismatch, MismatchSide
from ddprepro.evidence.collectives import Collective, file_name
from ddprepro.text import one_line

TABLE_ROW_PREFIX = "| "  # a line of evidence that starts with this is a table row, and its spaces are printed unchanged
OMITTED_COLUMNS_PREFIX = "Other sets of ranks that differ from these and are not shown: "
_MAX_COLUMNS = 3
_MAX_ROWS_BEFORE = 3
_MAX_ROWS_AFTER = 1


def describe_arguments(collective: Collective) -> str:
    """Return the operation and its arguments, such as "broadcast int32[3] root=0"."""
    args = collective.arguments
    reduce = "" if args.reduce == "SUM" else args.reduce
    root = f"root={collective.root}" if collective.root >= 0 else ""
    key = repr(args.key) if args.key else ""
    return " ".join(filter(None, [args.operation, args.dtype + args.shape.replace(" ", ""), reduce, root, key]))


def _format_cell(side: MismatchSide, number: int, show_file: bool) -> str:
    """Describe one collective. "-" means that it was never called, and "?" that the log no longer holds it."""
    collective = side.history.get(number)
    if not collective:
        return "-" if number > side.history.count else "?"
    text, site = one_line(describe_arguments(collective), 60), collective.site
    if site.stack:
        text += f" {one_line(file_name(site.frame), 40)}:{site.frame.line}" if show_file else f" line {site.frame.line}"
    return f"{text} (unfinished)" if collective.is_unfinished else text


def format_mismatch_table(mismatch: Mismatch) -> list[str]:
    """Return the lines of the table. The row of the mismatch is marked with ">"."""
    *smaller, largest = mismatch.sides
    sides = sorted([*smaller[: _MAX_COLUMNS - 1], largest], key=lambda side: side.ranks)
    first = max(1, mismatch.number - _MAX_ROWS_BEFORE)
    last = min(mismatch.number + _MAX_ROWS_AFTER, max(mismatch.number, *(side.history.count for side in sides)))
    sites = (collective.site for side in sides for collective in side.history.between(first, last))
    show_file = len({file_name(site.frame) for site in sites if site.stack}) > 1
    rows = [["#", *(one_line(side.name, 30) for side in sides)]]
    for number in range(first, last + 1):
        label = f"> {number}" if number == mismatch.number else str(number)
        rows.append([label, *(_format_cell(side, number, show_file) for side in sides)])
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    aligned = ([label.rjust(label_width), *map(str.ljust, cells, widths)] for label, *cells in rows)
    lines = [TABLE_ROW_PREFIX + "  ".join(cells).rstrip() for cells in aligned]
    if omitted := len(mismatch.sides) - len(sides):
        lines.append(f"{OMITTED_COLUMNS_PREFIX}{omitted}")
    return lines
