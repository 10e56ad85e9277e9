"""Stream texts from .txt, .csv, .tsv and .jsonl files, detecting encoding, dialect and header."""

import codecs
import csv
import io
import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from workbench.core.errors import DataError

TEXT_COLUMN_NAMES = (
    "text",
    "sentence",
    "content",
    "review",
    "prompt",
    "body",
    "message",
    "question",
    "messages",
    "conversations",
)
SEPARATORS = ",;\t|"
MAX_PREAMBLE_ROW_COUNT = 20
HEAD_LINE_COUNT = 200  # the lines used to detect the dialect and the header
MAX_SNIFFED_LENGTH = 16_384  # characters; the sniffer's time grows faster than its input
MAX_SAMPLE_COUNT = 512  # calibration gains little from more
Row = list[str]

# Bytes that are not UTF-8 are read as Windows-1252.
codecs.register_error(
    "workbench.cp1252",
    lambda error: (error.object[error.start : error.end].decode("cp1252", "replace"), error.end),  # type: ignore[union-attr]
)


def sample_randomly[Item](items: Iterable[Item]) -> list[Item]:
    """Reservoir-sample MAX_SAMPLE_COUNT items, in order. A stride could miss a periodic class."""
    generator, reservoir = random.Random(0), list[tuple[int, Item]]()
    for index, item in enumerate(items):
        if index < MAX_SAMPLE_COUNT:
            reservoir.append((index, item))
        elif (slot := int(generator.random() * (index + 1))) < MAX_SAMPLE_COUNT:
            reservoir[slot] = index, item
    return [item for _, item in sorted(reservoir, key=lambda entry: entry[0])]


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _normalize_name(name: str) -> str:
    return _collapse_whitespace(name).casefold()


def split_lines(text: str) -> list[str]:
    return [line for line in map(_collapse_whitespace, text.splitlines()) if line]


def _choose_column(
    file_name: str, columns: dict[str, list[str]], requested_column: str | None
) -> str:
    """Return `requested_column`, else one in TEXT_COLUMN_NAMES, else one with far more text."""
    columns_by_key = {_normalize_name(column): column for column in columns}
    if requested_column and _normalize_name(requested_column) in columns_by_key:
        return columns_by_key[_normalize_name(requested_column)]
    # Single words are ids or labels, and a value that every row repeats is metadata.
    letter_counts = Counter(
        {
            column: sum(map(str.isalpha, "".join(set(cells))))
            for column, cells in columns.items()
            if any(" " in cell for cell in cells)
        }
    )
    text_columns = [columns_by_key[key] for key in columns_by_key if key in TEXT_COLUMN_NAMES]
    if not requested_column and (len(text_columns) == 1 or "text" in columns_by_key):
        column = columns_by_key.get("text", text_columns[0])
        if _normalize_name(column) == "text" or column in letter_counts or not letter_counts:
            return column
        problem = f"has only single words in {column!r}"
    else:
        ranked_columns = *letter_counts.most_common(2), ("", 0), ("", 0)
        (column, max_letter_count), (_, second_letter_count) = ranked_columns[:2]
        if not max_letter_count:
            raise DataError(
                f"{file_name} holds no text in sentences. Name a column 'text', or save numeric "
                "data as .npy."
            )
        if not requested_column and max_letter_count >= 2 * second_letter_count:
            return column
        problem = (
            f"has no column {requested_column!r}"
            if requested_column
            else "has several columns of text"
        )
    column_list = ", ".join(map(repr, columns))
    raise DataError(f"{file_name} {problem}. Name one as the column: {column_list}.")


class _LineReader:
    """Iterates over a file's decoded lines, from the start on each iteration."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        from bs4.dammit import EncodingDetector  # slow to import

        encoding = EncodingDetector.strip_byte_order_mark(file.read(4))[1] or "utf-8"
        self.name = name
        self._stream = io.TextIOWrapper(file, encoding, "workbench.cp1252", newline="")

    def __iter__(self) -> Iterator[str]:
        self._stream.seek(0)
        for index, line in enumerate(self._stream):
            if "\0" in line:
                raise DataError(f"{self.name} is not a text file. Save it as UTF-8.")
            yield line if index else line.removeprefix("\ufeff")


def _parse_rows(lines: Iterable[str], separator: str, **dialect: Any) -> Iterator[Row]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)
    # "sep=;" is Excel's separator directive.
    return (row for row in rows if "".join(row).strip() and not re.match(r"sep=.?$", row[0]))


def _find_named_header(rows: Sequence[Row], header_keys: set[str]) -> int | None:
    indices = (
        i
        for i, row in enumerate(rows[:MAX_PREAMBLE_ROW_COUNT])
        if header_keys & set(map(_normalize_name, row))
    )
    return next(indices, None)


def _find_separator(head_lines: list[str], header_keys: set[str]) -> str:
    """Return the separator, or NUL for a single column, whose commas need no quotes."""
    for separator in SEPARATORS:
        rows = list(_parse_rows(head_lines[:MAX_PREAMBLE_ROW_COUNT], separator))
        if (index := _find_named_header(rows, header_keys)) is not None:
            return separator if len(rows[index]) > 1 else "\0"
    lines = [line.rstrip("\r\n") for line in head_lines if line.strip(f'{SEPARATORS}" \r\n')]
    # Sniff the second half, which is below any preamble.
    text = "\n".join(lines[len(lines) // 2 :] if len(lines) > 3 else lines)[:MAX_SNIFFED_LENGTH]
    with suppress(csv.Error):
        separator = csv.Sniffer().sniff(text, SEPARATORS).delimiter
        widths = Counter(map(len, _parse_rows(head_lines, separator)))
        width, row_count = widths.most_common(1)[0]
        is_prose = separator == "," and text.count(", ") >= text.count(",")
        if width > 1 and 2 * row_count > widths.total() and not is_prose:
            return separator
    return "\0"


def _find_header(rows: list[Row], header_keys: set[str]) -> tuple[Row, int]:
    """Return the column names and the index of the first data row."""
    if (index := _find_named_header(rows, header_keys)) is not None:
        return rows[index], index + 1
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    width = Counter(filled_counts).most_common(1)[0][0]
    index = next(index for index, count in enumerate(filled_counts) if count >= width)
    # A header is a row of short names, above texts that are longer.
    first_word_count, *later_word_counts = (
        max(len(cell.split()) for cell in row) for row in rows[index:]
    )
    mean_word_count = sum(later_word_counts) / max(len(later_word_counts), 1)
    if first_word_count <= 3 < mean_word_count and len(rows[index]) > 1:
        return rows[index], index + 1
    return [str(number) for number in range(1, len(rows[index]) + 1)], index


def _sample_table(
    lines: _LineReader,
    separator: str,
    requested_column: str | None,
    header_keys: set[str],
    quoting: Any,
) -> list[str]:
    """Sample the text column. Raise csv.Error if a quote is unclosed or joins complete rows."""

    def parse_rows() -> Iterator[Row]:
        return _parse_rows(lines, separator, quoting=quoting, strict=True)

    if not (head_rows := list(islice(parse_rows(), HEAD_LINE_COUNT))):
        return []
    column_names, first_index = _find_header(head_rows, header_keys)

    def iter_body() -> Iterator[Row]:
        for row in islice(parse_rows(), first_index, None):
            if any(map(str.strip, row[len(column_names) :])):
                raise DataError(
                    f"{lines.name} has more cells than columns in the row {row!r:.200}. "
                    "Put its text in quotes."
                )
            if separator == "\t" and any("\n" in cell and "\t" in cell for cell in row):
                raise csv.Error("a quote joins several rows")
            if row != column_names:
                yield row

    rows = sample_randomly(iter_body())
    columns: list[list[str]] = [[] for _ in column_names]
    for row in rows:
        for cells, cell in zip(columns, row, strict=False):
            cells.append(_collapse_whitespace(cell))
    cells_by_column = dict(zip(map(_collapse_whitespace, column_names), columns, strict=True))
    return cells_by_column[_choose_column(lines.name, cells_by_column, requested_column)]


def _read_table(lines: _LineReader, requested_column: str | None) -> list[str]:
    header_keys = (
        {_normalize_name(requested_column)} if requested_column else set(TEXT_COLUMN_NAMES)
    )
    try:
        separator = _find_separator(list(islice(lines, HEAD_LINE_COUNT)), header_keys)
        with suppress(csv.Error):
            return _sample_table(lines, separator, requested_column, header_keys, csv.QUOTE_MINIMAL)
        # Unbalanced quotes are literal characters.
        return _sample_table(lines, separator, requested_column, header_keys, csv.QUOTE_NONE)
    except csv.Error as error:
        raise DataError(f"Cannot read {lines.name}: {error}. Is a quote left open?") from error


def _get_text(value: Any) -> str:
    """Return the text of a JSON value. For a chat, join its messages' contents."""
    if isinstance(value, list):
        return " ".join(filter(None, map(_get_text, value)))
    if isinstance(value, dict):
        return _get_text(value.get("content", value.get("text", value.get("value"))))
    if not isinstance(value, str):
        return ""
    # A JSON string can contain an unpaired surrogate.
    return _collapse_whitespace(value.encode(errors="replace").decode())


def _read_json_lines(lines: _LineReader, requested_column: str | None) -> list[str]:
    def iter_records() -> Iterator[dict[str, Any]]:
        for line_number, line in enumerate(lines, 1):
            try:
                record = json.loads(line) if line.strip() else {}
                if record := dict({"text": record} if isinstance(record, str) else record.items()):
                    yield record
            except (ValueError, AttributeError, RecursionError) as error:
                raise DataError(
                    f"{lines.name}, line {line_number}, is not a JSON object or string. "
                    "Put one on each line."
                ) from error

    columns: dict[str, list[str]] = {}
    for record in (records := sample_randomly(iter_records())):
        for key, value in record.items():
            with suppress(RecursionError):
                if text := _get_text(value):
                    columns.setdefault(_normalize_name(key), []).append(text)
    return columns[_choose_column(lines.name, columns, requested_column)] if records else []


def read_texts(name: str, file: IO[bytes], column: str | None = None) -> Sequence[str]:
    """Return a random sample of the texts in `file`, whose type is the suffix of `name`."""
    lines, suffix = _LineReader(name, file), name.lower().rpartition(".")[2]
    if suffix == "txt":
        texts = sample_randomly(text for line in lines for text in split_lines(line))
    else:
        texts = (_read_json_lines if suffix == "jsonl" else _read_table)(lines, column)
    if not any(texts):
        raise DataError(f"{name} holds no text. Put one sample on each line.")
    return list(filter(None, texts))
