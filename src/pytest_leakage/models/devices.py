"""Select the device, and the batch size on it, for the pipeline and every adapter."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from pytest_leakage.errors import LeakageError, UsageError

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
GPU_KINDS = ("cuda", "mps")
GPU_DRIVER_PATHS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg", "/dev/kfd")

_active_request: ContextVar[DeviceRequest | None] = ContextVar("device_request", default=None)
_overflowed_models: ContextVar[set[str]] = ContextVar("overflowed_models")


@dataclass(frozen=True)
class BatchLimit:
    """The maximum number of items, and of pixels, in one batch."""

    max_items: int = sys.maxsize
    max_pixels: int = sys.maxsize

    def get_batch_size(self, pixels_per_item: int) -> int:
        """Return how many items fit in a batch, and at least 1."""
        return max(min(self.max_items, self.max_pixels // pixels_per_item), 1)


MAX_BATCH_PIXELS = 32_000_000
CPU_CALLABLE_BATCH_SIZE, GPU_CALLABLE_BATCH_SIZE = 16, 64


@dataclass(frozen=True)
class DeviceRequest:
    """The user's device and precision settings, with the resources assigned to this worker."""

    device: str = "auto"
    precision: str = "auto"
    default_gpu_index: int = 0
    thread_count: int | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise UsageError(
                f"the device is {self.device!r}, but must be auto, cpu, cuda, cuda:N or mps."
            )
        if self.precision not in PRECISIONS:
            raise UsageError(
                f"the precision is {self.precision!r}, but must be one of {', '.join(PRECISIONS)}."
            )

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def gpu_index(self) -> int:
        return int(self.device.partition(":")[2] or self.default_gpu_index)

    @property
    def may_use_gpu(self) -> bool:
        return self.kind != "cpu" and may_have_gpu()

    @property
    def batch_limit(self) -> BatchLimit:
        """The limit on a batch for a user's callable, whose memory use is unknown."""
        max_items = GPU_CALLABLE_BATCH_SIZE if self.may_use_gpu else CPU_CALLABLE_BATCH_SIZE
        return BatchLimit(max_items, MAX_BATCH_PIXELS)


@dataclass(frozen=True)
class ResolvedDevice:
    """The device and precision that one adapter uses for a `DeviceRequest`."""

    name: str
    precision: str
    thread_count: int | None = None

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


def select_device(
    request: DeviceRequest,
    library: str,
    is_gpu_usable: Callable[[str], bool],
    hint: str,
    auto_kinds: Sequence[str] = GPU_KINDS,
) -> str:
    """Return the name of the device on which `library` serves `request`.

    "auto" tries `auto_kinds` in order and then the CPU. An explicit GPU never falls back: the
    error ends with `hint`.
    """
    if request.may_use_gpu:
        for kind in auto_kinds if request.kind == "auto" else [request.kind]:
            if is_gpu_usable(name := f"cuda:{request.gpu_index}" if kind == "cuda" else kind):
                return name
    if request.kind in GPU_KINDS:
        raise _create_fallback_error(request, f"{library} cannot use it here", hint)
    return "cpu"


def require_device(
    request: DeviceRequest, model_name: str = "", observed_device: str | None = None
) -> None:
    """Raise if `request` names a GPU that is absent, or that `model_name` was seen not to use."""
    if request.kind not in GPU_KINDS:
        return
    if not may_have_gpu():
        raise _create_fallback_error(
            request, "this machine has no GPU driver", "Use a machine with a GPU"
        )
    if observed_device == "cpu":
        raise LeakageError(
            f"the device {request.device} was requested, but {model_name} runs its torch model on "
            "the CPU. Move the model and its input to that device, or pass --leakage-device=cpu."
        )


def get_device_request() -> DeviceRequest:
    """Return the request set by `use_device`, for code that cannot receive it as an argument."""
    return _active_request.get() or DeviceRequest()


@contextmanager
def use_device(request: DeviceRequest) -> Iterator[None]:
    """Apply `request` to the adapters that a user's code calls inside the block."""
    with _active_request.set(request):
        yield


@contextmanager
def track_overflows() -> Iterator[set[str]]:
    """Yield the set of names that `record_overflow` receives in the block."""
    names: set[str] = set()
    with _overflowed_models.set(names):
        yield names


def record_overflow(model_name: str) -> None:
    """Record that an adapter overflowed in float16, and recomputed those images in float32."""
    _overflowed_models.get(set()).add(model_name)


def may_have_gpu() -> bool:
    """Return False if a GPU can be ruled out without importing torch, which takes seconds."""
    return sys.platform != "linux" or any(Path(path).exists() for path in GPU_DRIVER_PATHS)


def count_cuda_devices() -> int:
    """Return the number of CUDA GPUs that torch can use."""
    if not may_have_gpu() or find_spec("torch") is None:
        return 0
    import torch

    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def cpu_has_bfloat16(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Return whether the CPU has native bfloat16. Emulation is 100 times slower than float32."""
    return cpuinfo.exists() and bool(re.search(r"\b(avx512|amx)_bf16\b", cpuinfo.read_text()))


def _create_fallback_error(request: DeviceRequest, reason: str, hint: str) -> LeakageError:
    return LeakageError(
        f"the device {request.device} was requested, but {reason}, so models would run on the "
        f"CPU. {hint}, or pass --leakage-device=cpu."
    )
