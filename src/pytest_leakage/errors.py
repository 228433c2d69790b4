"""Exception types, and helpers that build their messages."""

import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec

MAX_LISTED_NAMES = 14
UNPRINTABLE = re.compile(
    r"""[\x00-\x1f\x7f-\x9f\u2028\u2029]              # control characters and line separators
    | [\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]  # bidirectional controls
    | [\u200b\u2060\ufeff]                            # zero-width spaces
    | [\ud800-\udfff]                                 # lone surrogates
    """,
    re.VERBOSE,
)
# GitHub Actions runs a line that starts with "::", also after whitespace. It runs "##[" anywhere
# in a line, as Azure Pipelines does "##vso[" and TeamCity "##teamcity[".
_CI_COMMAND_START = re.compile(r"^\s*:(?=:)|##(?=[A-Za-z]*\[)")


class LeakageError(Exception):
    """An error that prevents a measurement.

    Args:
        public: The cause and the fix. It may appear in a report.
        private: Details that may identify a person, such as a file name or a cell value. They are
            written to the terminal only.
    """

    def __init__(self, public: str, private: str = "") -> None:
        public, private = escape_lines(public), escape_lines(private)
        super().__init__(f"{public}\n  {private}" if private else public)
        self.public, self.private = public, private


class UsageError(LeakageError, ValueError):
    """A marker, setting, argument or table is invalid."""


class GateFailedError(AssertionError):
    """A gate did not pass."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_lines(message))


def escape_unprintable(text: str) -> str:
    """Replace each character that matches `UNPRINTABLE` with its Python escape sequence."""
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_json(text: str) -> str:
    """Replace the characters of the JSON `text` that match `UNPRINTABLE`, except line breaks."""
    return UNPRINTABLE.sub(lambda x: "\n" if x[0] == "\n" else rf"\u{ord(x[0]):04x}", text)


def escape_line(text: str) -> str:
    """Return `text` as one line that no terminal or CI service interprets. It is idempotent."""
    return _CI_COMMAND_START.sub(
        lambda match: rf"{match[0][:-1]}\x{ord(match[0][-1]):x}", escape_unprintable(text)
    )


def escape_lines(text: str) -> str:
    """Apply `escape_line` to each line of `text`, and keep the line breaks."""
    return "\n".join(map(escape_line, text.split("\n")))


def suggest_name(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a hint that lists `valid_names`, starting with the closest match if there is one."""
    from difflib import get_close_matches

    names = list(valid_names)
    matches = get_close_matches(unknown_name, names, n=1)
    choices = f"Choose from: {', '.join(names)}."
    return f"Did you mean {matches[0]!r}? {choices}" if matches else choices


def join_names(names: Sequence[str]) -> str:
    """Return the first `MAX_LISTED_NAMES` names, and the number of the others."""
    omitted_count = len(names) - MAX_LISTED_NAMES
    suffix = f", and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix


def format_exception(error: BaseException) -> str:
    """Return the exception's type and message, without a traceback."""
    return f"{type(error).__name__}: {error}"


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Raise unless all `modules` are installed. They are not imported, which takes seconds."""
    for module in modules:
        if find_spec(module) is None:
            raise LeakageError(
                f"{feature} needs {module}, which is not installed. "
                f"Install the extra: pytest-leakage[{extra}]."
            )
