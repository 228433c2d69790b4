"""Format numbers and text for index.html and summary.md."""

import re
from collections.abc import Iterable
from decimal import Decimal
from math import floor, log10
from typing import Any

from pytest_leakage.errors import escape_unprintable

MAX_TEXT_LENGTH = 2000
_LOWERCASE_WORD = re.compile(r"(held-out|keep-rate|[a-z]+)\b(?![-./])")


def format_fixed(value: float, digits: int = 3) -> str:
    return f"{value:.{digits}f}"


def format_signed(value: float, digits: int = 3) -> str:
    return f"{value:+.{digits}f}"


def format_percent(value: float, digits: int = 3) -> str:
    """Return a percentage with the digits of `format_fixed`, so that both round identically."""
    return f"{Decimal(format_fixed(value, digits)).scaleb(2):f}%"


def format_decimal(value: float) -> str:
    """Return the shortest form without an exponent: 0.00001, not 1e-05."""
    return f"{Decimal(f'{value:g}'):f}"


def choose_digits(rates: Iterable[float], minimum: int = 3) -> int:
    """Return the decimal places that give the smallest positive rate two significant digits."""
    return max([minimum, *(1 - floor(log10(rate)) for rate in rates if rate > 0)])


def format_count(count: float, noun: str = "") -> str:
    """Return `count` with thousands separators, followed by `noun` in singular or plural."""
    number = f"{count:,}".removesuffix(".0")
    return f"{number} {noun}{'s' * (count != 1)}" if noun else number


def format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def format_timestamp(iso_timestamp: str) -> str:
    return iso_timestamp.replace("T", " ").replace("+00:00", " UTC")


def format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def capitalize_text(text: str) -> str:
    """Capitalize the first word, unless it is an identifier such as vit-base or row_order."""
    return text[0].upper() + text[1:] if _LOWERCASE_WORD.match(text) else text


def format_sentence(text: str) -> str:
    return capitalize_text(text) + "." * (not text.endswith((".", "?")))


def sanitize_text(text: str) -> str:
    """Return `text` on one line, with unprintable characters escaped, cut at MAX_TEXT_LENGTH.

    A run of whitespace becomes one space, unless it consists only of spaces.
    """
    line = re.sub(r"\s+", lambda match: " " if match[0].strip(" ") else match[0], text)
    line = escape_unprintable(line)
    return line if len(line) <= MAX_TEXT_LENGTH else line[:MAX_TEXT_LENGTH] + "…"
