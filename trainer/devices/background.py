"""Work that only reads tensors, and runs beside a step."""

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class Background(Generic[T]):
    """On a GPU it has a stream, which starts after what is queued now. `work` must wait for its kernels."""

    def __init__(self, device: torch.device, work: Callable[[], T]) -> None:
        self._error: Exception | None = None
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if stream:
            stream.wait_stream(torch.cuda.current_stream(device))

        def run() -> None:
            try:
                if stream:
                    torch.cuda.set_device(device)  # A new thread would otherwise open a context on GPU 0.
                with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                    self._result = work()
            except Exception as error:  # Raised again by `result`.
                self._error = error

        self._thread = threading.Thread(target=run, name="beside-the-step", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        self._thread.join()

    def result(self) -> T:
        self.wait()
        if self._error:
            raise self._error
        return self._result
