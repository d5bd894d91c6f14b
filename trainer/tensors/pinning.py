"""Host memory that a GPU can copy into at full speed.

torch's own pinned memory comes in powers of two and is never given back, which can nearly double a snapshot.
So ordinary pages are registered with CUDA instead.
"""

import mmap
import weakref

import torch
from torch import Tensor


def pinned_bytes(size: int) -> Tensor:
    # Pages of its own, since registered ranges may not overlap.
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    buffer = torch.frombuffer(pages, dtype=torch.uint8)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0))
    weakref.finalize(buffer, _unpin, buffer.data_ptr(), torch.cuda.current_device(), pages).atexit = False
    return buffer


def _unpin(address: int, device: int, still_mapped: mmap.mmap) -> None:
    # An upload's thread may be the last to hold the buffer, and would otherwise open a context on GPU 0.
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
