"""Reports are written in Markdown, so that they can go into the documentation as they are."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, or an empty string if there are no rows."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|" + "---|" * len(header), *lines]) if lines else ""


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def section(title: str, *blocks: str) -> str:
    """Return the blocks under a heading, or an empty string if all of them are empty."""
    return "\n\n".join([f"## {title}", *filter(None, blocks)]) if any(blocks) else ""


def last_line(error: str) -> str:
    """Return the line of a traceback or a log that is likeliest to name the cause."""
    return error.strip().rpartition("\n")[2]
