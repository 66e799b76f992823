"""Keep the benchmarks' results, and make the manual's figures from them.

  record NAME   passes a benchmark's output on, and keeps its tables in benches/results/NAME.csv
  write         brings README.md and docs/ up to date with those files
  check         fails if `write` would change anything

A table is known by the line above it, or else by its first heading. A run replaces only the tables
that it prints. A cell such as `1.02 / 33` has parts, which count from 1.

A page asks for a table, or for one figure, in a comment. A figure must not start a line, or
Markdown ends the paragraph there. The start of a title or a row is enough:

  <!-- table NAME; TITLE; part=2; columns=A|B; rows=C|D; corner=TEXT -->  ...  <!-- end -->
  <!-- figure NAME; TITLE; ROW; COLUMN; part=2; digits=1 -->  ...  <!-- end -->
"""

import argparse
import csv
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, fields
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benches/results"
REQUEST = re.compile(r"(<!-- (table|figure) (.*?) -->).*?(<!-- end -->)", re.DOTALL)


@dataclass(frozen=True)
class Figure:
    table: str
    row: str
    column: str
    part: str
    value: str
    hardware: str


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip()[1:-1].split("|")]


def parse(lines: Iterable[str], hardware: str) -> Iterator[Figure]:
    above = ""
    for is_table, group in groupby(lines, lambda line: line.startswith("|")):
        if not is_table:
            above = next((line.strip("#\n ") for line in reversed([*group]) if line.strip()), "")
            continue
        (corner, *columns), _, *rows = map(cells, group)
        for row, *values in rows:
            for column, value in zip(columns, values, strict=False):
                for part, text in enumerate(value.split(" / "), 1):
                    yield Figure(corner or above, row, column, str(part), text, hardware)


def read(name: str) -> list[Figure]:
    with (RESULTS / f"{name}.csv").open(encoding="utf-8") as file:
        return [Figure(**row) for row in csv.DictReader(file)]


def record(name: str, hardware: str) -> None:
    lines = []
    for line in sys.stdin:
        print(line, end="", flush=True)
        lines.append(line)
    fresh, path = list(parse(lines, hardware)), RESULTS / f"{name}.csv"
    if not fresh:
        sys.exit(f"{name} printed no table")
    titles = {figure.table for figure in fresh}
    kept = [figure for figure in read(name) if figure.table not in titles] if path.exists() else []
    RESULTS.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        rows = [[field.name for field in fields(Figure)], *map(astuple, kept + fresh)]
        csv.writer(file, lineterminator="\n").writerows(rows)


def only(start: str, names: Iterable[str]) -> str:
    """The name that is `start`, or else the one that begins so."""
    known = list(dict.fromkeys(names))
    found = [start] if start in known else [name for name in known if name.startswith(start)]
    if len(found) != 1:
        raise LookupError(f"`{start}` fits {len(found)} of {known}")
    return found[0]


class Table:
    def __init__(self, name: str, title: str, options: dict[str, str]) -> None:
        figures, self.options = read(name), options
        self.title = only(title, (figure.table for figure in figures))
        self.figures = [figure for figure in figures if figure.table == self.title]

    def names(self, kind: str) -> list[str]:
        every = list(dict.fromkeys(getattr(figure, kind) for figure in self.figures))
        wanted = self.options.get(f"{kind}s")
        return [only(start, every) for start in wanted.split("|")] if wanted else every

    def cell(self, row: str, column: str) -> str:
        parts = [one.value for one in self.figures if (one.row, one.column) == (row, column)]
        # A cell of one part, such as `out of time`, stands for each.
        if "part" in self.options and len(parts) > 1:
            parts = [parts[int(self.options["part"]) - 1]]
        if "digits" in self.options:
            parts = [f"{float(part):.{self.options['digits']}f}" for part in parts]
        return " / ".join(parts)

    def markdown(self) -> str:
        columns = self.names("column")
        lines = [[self.options.get("corner", self.title), *columns], ["---"] * (1 + len(columns))]
        lines += [[row, *(self.cell(row, one) for one in columns)] for row in self.names("row")]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        hardware = "; ".join(dict.fromkeys(figure.hardware for figure in self.figures))
        return f"\n{body}\n\n*{hardware}*\n"


def answer(request: re.Match[str]) -> str:
    start, kind, text, end = request.groups()
    words = [word.strip() for word in text.split(";")]
    count = 2 if kind == "table" else 4
    options = dict(word.split("=", 1) for word in words[count:])
    if kind == "table":
        return start + Table(words[0], words[1], options).markdown() + end
    table = Table(words[0], words[1], options | {"rows": words[2], "columns": words[3]})
    return start + table.cell(*table.names("row"), *table.names("column")) + end


def stale_pages() -> Iterator[tuple[Path, str]]:
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        try:
            fresh = REQUEST.sub(answer, text)
        except (LookupError, OSError, ValueError) as error:
            sys.exit(f"{page.name} asks for a figure that is not there: {error}")
        if fresh != text:
            yield page, fresh


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    verbs = parser.add_subparsers(dest="verb", required=True)
    recording = verbs.add_parser("record")
    recording.add_argument("name")
    recording.add_argument("--hardware", required=True, help="the card and driver, or the CPU")
    verbs.add_parser("write")
    verbs.add_parser("check")
    arguments = parser.parse_args()
    if arguments.verb == "record":
        return record(arguments.name, arguments.hardware)
    for page, text in stale_pages():
        if arguments.verb == "check":
            sys.exit(f"{page.name} differs from the results: run `scripts/figures.py write`")
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
