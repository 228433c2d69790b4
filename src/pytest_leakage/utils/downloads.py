"""Retry a download that a server refused temporarily. Standard library only."""

import re
import time
from collections.abc import Callable
from typing import Any

RETRY_DELAYS_SECONDS = (1, 2, 4, 8)
MAX_RETRY_DELAY_SECONDS = 300  # the Hugging Face Hub's rate limit window
TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


def retry_download[Result](
    download: Callable[[], Result], retry_on: tuple[type[Exception], ...] = ()
) -> Result:
    """Return `download()`, calling it again after a transient HTTP status or one of `retry_on`.

    An unreachable host is not retried, so that a machine without a network does not wait.
    """
    for default_delay in RETRY_DELAYS_SECONDS:
        try:
            return download()
        except Exception as error:
            response = _find_transient_response(error)
            if response is None and not isinstance(error, retry_on):
                raise
            delay = max(default_delay, _get_requested_delay(response))
            time.sleep(min(delay, MAX_RETRY_DELAY_SECONDS))
    return download()


def _find_transient_response(error: BaseException | None) -> Any:
    while error is not None:
        response = getattr(error, "response", error)  # urllib's error is also its response
        status = getattr(response, "status_code", None) or getattr(response, "code", None)
        if status in TRANSIENT_STATUS_CODES:
            return response
        error = error.__cause__
    return None


def _get_requested_delay(response: Any) -> int:
    """Return the seconds in `Retry-After`, or until an exhausted `RateLimit` resets, or 0."""
    headers = getattr(response, "headers", None) or {}
    match = re.fullmatch(r"(\d+)", headers.get("Retry-After", "")) or re.search(
        r"\br=0;\s*t=(\d+)", headers.get("RateLimit", "")
    )
    return int(match[1]) if match else 0
