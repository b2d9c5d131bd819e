"""Parses `--set FLAG=VALUE,VALUE`. A comma separates the values of a sweep, unless it is inside brackets or quotes."""

import json
import math
import re

from experiments import scripts
from experiments.errors import UsageError, prefix_errors, require
from experiments.launcher.study_file import RESERVED_FLAGS

Value = str | list[str]  # Unparsed text. A list holds the items of a tuple.

MAX_COMBINATIONS = 1000
CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}
TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|.', re.DOTALL)  # A quoted string, or one character.
GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
# For these flags, 12,500 means one number. For a layer size, 64,128 means two.
COUNT_FLAGS = (*scripts.SCALED_FLAGS, "dataset_size")


def require_no_digit_separator(is_number: object, text: str) -> None:
    require(
        not is_number,
        f"{text!r} looks like one number with a thousands separator or a decimal comma, but a comma separates "
        "values. Write numbers as 1000000 or 0.001. For several values, add a space after each comma, in quotes.",
    )


def split_values(text: str) -> list[str]:
    """Split `text` at the commas that no bracket or quote encloses."""
    parts = [""]
    expected_brackets: list[str] = []
    for token in TOKEN.findall(text):
        if token in CLOSING_BRACKETS:
            expected_brackets.append(CLOSING_BRACKETS[token])
        elif token in CLOSING_BRACKETS.values():
            require(expected_brackets and expected_brackets.pop() == token, f"{text!r} has an unmatched {token}.")
        if token == "," and not expected_brackets:
            parts.append("")
        else:
            parts[-1] += token
    if expected_brackets:
        raise UsageError(f"{text!r} lacks a closing {expected_brackets[-1]}.")
    for previous_part, part in zip(parts, parts[1:]):
        require_no_digit_separator(previous_part[-1:].isdigit() and re.match(r"0\d", part), text)
    values = [part.strip() for part in parts]
    require(all(values), f"{text!r} has an empty value. A space after a comma needs quotes around the whole pair.")
    return values


def parse_value(text: str) -> Value:
    if text[0] in "[(" and text[-1] in "])":
        items = text[1:-1].strip().removesuffix(",")
        return split_values(items) if items else []
    if text[0] == "{":
        try:
            return json.dumps(json.loads(text), sort_keys=True)
        except ValueError as error:
            raise UsageError(f"{text} is not JSON ({error}). In a shell, enclose it in single quotes.") from error
    return text


def parse_settings(pairs: tuple[str, ...]) -> dict[str, list[Value]]:
    """Return each flag's values: one, or several for a sweep."""
    settings: dict[str, list[Value]] = {}
    for pair in pairs:
        flag, _, text = pair.partition("=")
        name = flag.replace("-", "_")
        require(name and text, f"--set takes FLAG=VALUE pairs, not {pair!r}.")
        require(name not in RESERVED_FLAGS, f"--set cannot change {flag}: see --help for its option.")
        require(name not in settings, f"--set has {flag} twice. For a sweep, write {flag}=A,B.")
        with prefix_errors(f"--set {scripts.to_kebab_case(name)}"):
            require_no_digit_separator(name in COUNT_FLAGS and GROUPED_INTEGER.fullmatch(text), text)
            settings[name] = [parse_value(part) for part in dict.fromkeys(split_values(text))]
    count = math.prod(map(len, settings.values()))
    require(count <= MAX_COMBINATIONS, f"--set makes {count:,} combinations. The limit is {MAX_COMBINATIONS:,}.")
    return settings


def format_setting(name: str, value: Value) -> str:
    text = value if isinstance(value, str) else f"[{', '.join(value)}]"
    return f"{scripts.to_kebab_case(name)} = {text}"
