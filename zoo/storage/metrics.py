"""metrics.csv: a row for each logged step, and an empty cell where a number was not measured."""

import csv
import io
import itertools
from collections.abc import Iterable
from pathlib import Path

from zoo.utils.errors import ZooError
from zoo.utils.files import write_text

Row = dict[str, float]

STEP, SECONDS, RETURN, EVAL_RETURN = "step", "seconds", "episode/return", "eval/return"
RETURN_LAST_100 = "episode/return_last_100"
EVAL_TRUNCATED = "eval/truncated_episodes"


def read_metrics(path: Path, rows: int | None = None) -> list[Row]:
    """Read the first `rows` rows, or all. An incomplete last line, as in a running run's file, is skipped."""
    if not path.exists():
        return []
    # Not `str.splitlines`, which also splits at U+2028 and other characters that a column name may contain.
    lines = io.StringIO(path.read_text(encoding="utf-8-sig"))
    records = itertools.islice(csv.DictReader(line for line in lines if line.endswith("\n")), rows)
    try:
        return [{name: float(cell) for name, cell in record.items() if cell} for record in records]
    except (TypeError, ValueError, csv.Error) as error:
        raise ZooError(f"{path} is damaged: {error}.") from None


class MetricsFile:
    """Appends rows to metrics.csv, and rewrites the file when a row adds a column."""

    def __init__(self, path: Path, rows: list[Row]) -> None:
        self.path, self.rows = path, rows
        self._rewrite()

    def append(self, row: Row) -> None:
        self.rows.append(row)
        if row.keys() <= self._columns.keys():
            with self.path.open("a", encoding="utf-8") as file:
                file.write(_format_csv([self._format_cells(row)]))
        else:
            self._rewrite()

    def _rewrite(self) -> None:
        self._columns = dict.fromkeys([STEP, SECONDS, *(name for row in self.rows for name in row)])
        write_text(self.path, _format_csv([self._columns, *map(self._format_cells, self.rows)]))

    def _format_cells(self, row: Row) -> list[str]:
        return [_format_cell(row[name]) if name in row else "" for name in self._columns]


def _format_cell(value: float) -> str:
    return str(int(value)) if value % 1 == 0 and abs(value) < 1e15 else f"{value:.7g}"


def _format_csv(rows: Iterable[Iterable[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
