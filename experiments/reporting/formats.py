"""Format a table as Markdown, LaTeX or CSV. Names come from run directories, so each format escapes them."""

import csv
import io
import math
import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

LATEX_ESCAPES = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "ρ": r"$\rho$",
}


@dataclass(frozen=True)
class Table:
    suffix: str
    """Follows "scores" in the file name."""
    caption: str
    """Empty for a bare table, to go under a paper's own caption."""
    lines: list[list[str]]
    """The formatted cells: the header, then the rows."""
    records: list[dict[str, Any]]
    """The unrounded values, for the CSV file."""
    text_column_count: int = 2


def escape_markdown(text: str) -> str:
    # An underscore inside a word is not emphasis.
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def escape_latex(text: str) -> str:
    return "".join(LATEX_ESCAPES.get(char, char) for char in " ".join(text.split()))


def format_markdown(table: Table) -> str:
    header, *rows = ([escape_markdown(cell) for cell in line] for line in table.lines)
    rule = ["---" if column < table.text_column_count else "---:" for column in range(len(header))]
    grid = "".join(f"| {' | '.join(line)} |\n" for line in [header, rule, *rows])
    return f"{escape_markdown(table.caption)}\n\n{grid}" if table.caption else grid


def format_latex(table: Table) -> str:
    # The empty group keeps a leading [ or * from being read as an argument of the previous row's \\.
    header, *rows = ("{}" + " & ".join(map(escape_latex, line)) + r" \\" for line in table.lines)
    columns = ("l" * table.text_column_count).ljust(len(table.lines[0]), "r")
    tabular = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    lines = [*tabular, r"\end{tabular}"]
    if table.caption:
        lines = [r"\begin{table}", rf"\caption{{{escape_latex(table.caption)}}}", *lines, r"\end{table}"]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *lines, ""])


def escape_csv_cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value  # A spreadsheet would evaluate it as a formula.
    return "" if isinstance(value, float) and math.isnan(value) else value


def format_csv(records: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(name for record in records for name in record))
    text = io.StringIO()
    lines: list[list[Any]] = [columns, *([record.get(name) for name in columns] for record in records)]
    csv.writer(text, lineterminator="\n").writerows(map(escape_csv_cell, line) for line in lines)
    return text.getvalue()


def format_data_frame(table: pd.DataFrame) -> str:
    escaped_columns = {
        name: table[name].map(escape_csv_cell) for name in table.select_dtypes(exclude=["number", "bool"])
    }
    return table.assign(**escaped_columns).rename(columns=escape_csv_cell).to_csv(index=False, lineterminator="\n")
