"""What the torch adapters share: precision, batched inference and forward hooks."""

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import batched
from operator import attrgetter
from typing import Any

from pytest_leakage.models.base import Adapter
from pytest_leakage.models.batching import BatchSizer, run_in_batches
from pytest_leakage.models.devices import (
    DeviceRequest,
    ResolvedDevice,
    count_cuda_devices,
    cpu_has_bfloat16,
    get_device_request,
    select_device,
)
from pytest_leakage.models.regions import Region, get_sizes, group_by_size
from pytest_leakage.utils.overrides import SharedOverride

FREE_MEMORY_FRACTION = 0.25  # for each of the detector, the preprocessing and the embedder
PADDED_SIZE_BITS = 3

_CPU_LOCK = threading.Lock()


class TorchAdapter(Adapter):
    """An adapter whose model is a torch module."""

    extra = "faces"

    @property
    def accepts_regions(self) -> bool:
        return True

    def resolve_device(self, request: DeviceRequest) -> ResolvedDevice:
        hint = "Install a torch build and a driver that support it"
        name = select_device(request, "torch", _is_gpu_usable, hint)
        if request.precision != "auto":
            return ResolvedDevice(name, request.precision)
        if name != "cpu":
            return ResolvedDevice(name, "float16")
        uses_bfloat16 = cpu_has_bfloat16() and self._supports_bfloat16()
        return ResolvedDevice(name, "bfloat16" if uses_bfloat16 else "float32")

    def unload_model(self) -> None:
        was_loaded = self._model is not None
        super().unload_model()
        if was_loaded and count_cuda_devices():
            import torch

            torch.cuda.empty_cache()

    def _supports_bfloat16(self) -> bool:
        """Return whether vectors keep a cosine of 0.999 to float32's. ResNet-50 gives 0.994."""
        return False


def move_to_device(model: Any, device: ResolvedDevice) -> Any:
    """Return `model` ready for inference. Norms and residual sums stay in float32."""
    import torch

    model = model.eval().requires_grad_(False).to(device.name)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            layer.to(getattr(torch, device.precision))
    is_2d = all(weights.ndim <= 4 for weights in model.state_dict().values())
    return model.to(memory_format=torch.channels_last) if is_2d else model


def create_batch_sizer(device: ResolvedDevice, max_size: int, bytes_per_unit: float) -> BatchSizer:
    """Return a sizer for `max_size` units, halved until they fit in a GPU's free memory."""
    import torch

    free_bytes = math.inf
    if device.kind == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device.name) - torch.cuda.memory_allocated(
            device.name
        )
        free_bytes = torch.cuda.mem_get_info(device.name)[0] + cached_bytes
    elif device.kind == "mps":
        free_bytes = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    while max_size > 1 and max_size * bytes_per_unit > FREE_MEMORY_FRACTION * free_bytes:
        max_size //= 2
    return BatchSizer(max_size)


def pad_batch(inputs: Any, min_size: int = 1) -> Any:
    """Repeat the last row up to one of a few sizes, since cuDNN and oneDNN plan for each size."""
    import torch

    step = 1 << max(len(inputs).bit_length() - PADDED_SIZE_BITS, 0)
    padding = max(-len(inputs) % step, min_size - len(inputs))
    if not padding:
        return inputs
    rows = inputs.movedim(1, -1)  # keeps channels last
    return torch.cat([rows, rows[-1:].expand(padding, *rows.shape[1:])]).movedim(-1, 1)


def run_on_regions[Result](
    process_regions: Callable[[list[Region]], Result],
    regions: Sequence[Region],
    sizer: BatchSizer,
    device: ResolvedDevice,
    max_padding: float,
    min_size: tuple[int, int] = (1, 1),
) -> tuple[list[int], list[Result]]:
    """Process batches of similar size, and return the order of `regions` in them, and the results.

    `sizer` counts pixels, with each region at least as wide and high as `min_size`.
    """
    index_groups = group_by_size(regions, max_padding)
    groups = [[regions[index] for index in indices] for indices in index_groups]
    sized = [(group, int(get_sizes(group).max(axis=0).clip(min_size).prod())) for group in groups]
    results = run_inference(lambda batch: process_regions(list(batch)), sized, sizer, device)
    return [index for indices in index_groups for index in indices], results


def run_inference[Item, Result](
    process_batch: Callable[[Sequence[Item]], Result],
    groups: Sequence[tuple[Sequence[Item], int]],
    sizer: BatchSizer,
    device: ResolvedDevice,
) -> list[Result]:
    """Return `process_batch` of slices of each group, without gradients, in the device's precision.

    A group is its items and the size of each, in the unit of `sizer`.

    On a CPU, batches run concurrently and divide torch's threads. Intra-op threads synchronize
    after every operation and idle during preprocessing, which on a loaded machine costs up to 10x.
    """
    import torch

    dtype = None if device.precision == "float32" else getattr(torch, device.precision)

    def run_job(job: tuple[Sequence[Item], int]) -> list[Result]:
        with torch.inference_mode(), torch.autocast(device.kind, dtype, dtype is not None):
            return run_in_batches(process_batch, job[0], sizer, job[1])

    if device.kind != "cpu":
        with _get_float32_override():
            return [result for group in groups for result in run_job(group)]

    def initialize_worker() -> None:
        torch.get_num_threads()  # a new thread's first call would reset the count set below
        torch.set_num_threads(thread_count // worker_count)

    # One call uses every core, and changes torch's process-wide thread count.
    with _CPU_LOCK, _get_float32_override(), ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(
            thread_count := get_device_request().thread_count or torch.get_num_threads()
        )
        items_per_thread = math.ceil(sum(len(items) for items, _ in groups) / thread_count)
        jobs = [
            (batch, size)
            for items, size in groups
            for batch in batched(
                items, min(sizer.get_item_count(size), items_per_thread), strict=False
            )
        ]
        map_jobs: Any = map
        if (worker_count := min(thread_count, len(jobs))) > 1:
            pool = ThreadPoolExecutor(worker_count, initializer=initialize_worker)
            map_jobs = stack.enter_context(pool).map
        return [result for results in map_jobs(run_job, jobs) for result in results]


@cache
def _get_float32_override() -> SharedOverride:
    """Turn off TF32, and cuDNN's selection of algorithms by timing, which varies between runs."""
    import torch

    operators = attrgetter("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")
    settings = [(owner, "fp32_precision", "ieee") for owner in operators(torch.backends)]
    return SharedOverride(*settings, (torch.backends.cudnn, "benchmark", False))


@contextmanager
def capture_first_layer_input[Value](
    read_tensor: Callable[[Any], Value], scale: float = 1
) -> Iterator[list[Value]]:
    """Yield a list that receives `read_tensor` of the first input to any layer with weights.

    Every floating-point input to that layer is multiplied by `scale`.
    """
    first_layers: list[Any] = []
    captured: list[Value] = []
    torch = sys.modules.get("torch")
    if torch is None:
        yield captured
        return

    def intercept_input(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        capture_input(layer, inputs)
        if scale != 1 and layer in first_layers and inputs[0].is_floating_point():
            return inputs[0] * scale, *inputs[1:]
        return None

    def capture_input(layer: Any, inputs: tuple[Any, ...]) -> None:
        # Layers inside a TorchScript module call no hooks, so the module counts as one layer.
        is_scripted = isinstance(layer, torch.jit.ScriptModule)
        if captured or not inputs or not (is_scripted or next(layer.children(), None) is None):
            return
        has_weights = is_scripted or next(layer.parameters(), None) is not None
        if has_weights and torch.is_tensor(inputs[0]):
            first_layers.append(layer)
            captured.append(read_tensor(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(intercept_input):
        yield captured


def _is_gpu_usable(name: str) -> bool:
    if name != "mps":
        return int(name.removeprefix("cuda:")) < count_cuda_devices()
    import torch

    return bool(torch.backends.mps.is_available())
