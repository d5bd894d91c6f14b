"""The variables that NCCL and torch's wrapper of it read, and whether NCCL can use a fast network here."""

import contextlib
import ctypes
import os
import resource
from pathlib import Path

WATCHDOG_OFF = {
    # Otherwise torch's watchdog ends the process at the first error, and with it the state.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # For each failed collective it sleeps four times this long (a minute), with a lock that the next needs.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # A wait that blocks could not be left when a peer dies.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
}
SHARING_A_GPU = {"NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}

_SITE_FILE = Path("/etc/nccl.conf")
_ADAPTERS = Path("/sys/class/infiniband")
_ADAPTER_DEVICES = Path("/dev/infiniband")
_LEAST_LOCKED_MEMORY = 2**30


def setting(name: str) -> str | None:
    """As NCCL finds it: in the environment, else in the user's file, else in the site's."""
    if name in os.environ:
        return os.environ[name]
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), _SITE_FILE):  # noqa: PTH111 (Path's may raise)
        with contextlib.suppress(OSError):
            for line in Path(path).read_text(errors="replace").splitlines():
                if line.startswith(f"{name}="):
                    return line.partition("=")[2]
    return None


def set_default(name: str, value: str) -> None:
    """A variable outranks NCCL's files, so it is set only where they are silent."""
    if setting(name) is None:
        os.environ[name] = value


def prepare_process() -> None:
    os.environ.update(WATCHDOG_OFF)
    # By default each algorithm connects at its first use, inside a call that waits for the slowest peer.
    set_default("NCCL_RUNTIME_CONNECT", "0")


def why_no_rdma() -> str | None:
    """What keeps NCCL on this machine from InfiniBand, RoCE or EFA, with the remedy if there is one."""
    adapters = list(_ADAPTERS.glob("*"))
    is_efa = any((adapter / "device/driver").resolve().name == "efa" for adapter in adapters)
    if (setting("NCCL_NET") or "").lower() == "socket":
        return "NCCL_NET is Socket."
    if not adapters:
        return "This machine has no InfiniBand, RoCE or EFA adapter."
    if not any(_ADAPTER_DEVICES.glob("uverbs*")):
        return f"{_ADAPTER_DEVICES} has no device. Pass it to the container, or load the module ib_uverbs."
    if is_efa and not (setting("NCCL_NET_PLUGIN") or _loads("libnccl-net.so")):
        return "EFA needs AWS's plugin aws-ofi-nccl. Put its folder in LD_LIBRARY_PATH."
    if not is_efa and setting("NCCL_IB_DISABLE") == "1":
        return "NCCL_IB_DISABLE is 1."
    if not _loads("libibverbs.so.1"):
        return "libibverbs is missing. Install the packages libibverbs1 and ibverbs-providers."
    return None


def why_rdma_may_fail() -> str | None:
    """An adapter needs locked memory. With too little, NCCL fails instead of falling back."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or limit >= _LEAST_LOCKED_MEMORY:
        return None
    return f"Only {limit // 1024} KiB of memory may be locked."


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
