"""An ordinary torchrun script: `plain_script.py NOTES [FAULT [TIMES]]`.

It all-reduces, notes each step and resumes from its own checkpoint, until 5 steps are done and NOTES has no
file `hold`. The last rank acts out the fault at step 3.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

notes, fault, times = Path(sys.argv[1]), *[*sys.argv[2:], None, None][:2]
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()


def save_and_leave(*_):
    (notes / f"saved-{os.getpid()}").touch()
    os._exit(0)


signal.signal(signal.SIGTERM, save_and_leave)
checkpoint = notes / "checkpoint"
step = len(checkpoint.read_bytes()) if checkpoint.exists() else 0
print(f"rank {rank} of {size} starts at step {step}, restart {os.environ['TORCHELASTIC_RESTART_COUNT']}")
while True:
    fired = len(list(notes.glob("fired-*")))
    if fault and rank == size - 1 and step >= 3 and fired < int(times or 1):
        (notes / f"fired-{fired}").touch()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("the script was told to fail")
    votes = torch.tensor([1, step if rank == 0 else 0, int((notes / "hold").exists())])
    dist.all_reduce(votes)
    assert votes[0] == size
    step = int(votes[1]) + 1
    with (notes / "steps").open("a") as file:
        file.write(f"{step} {os.getpid()} {time.time()}\n")
    if rank == 0:
        with checkpoint.open("ab") as file:
            file.write(b".")
    if step >= 5 and not votes[2]:
        break
    time.sleep(0.05)
dist.destroy_process_group()
