"""Give a gate function the recorder of the test that calls it. Standard library only."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_leakage.gates.recorder import GateRecorder

# A stack, since pytester runs pytest inside pytest. Not a ContextVar, since tests start threads.
_providers: list[Callable[[], GateRecorder]] = []


@contextmanager
def activate_recorder(get_recorder: Callable[[], GateRecorder]) -> Iterator[None]:
    _providers.append(get_recorder)
    try:
        yield
    finally:
        _providers.pop()


def get_active_recorder() -> GateRecorder | None:
    return _providers[-1]() if _providers else None
