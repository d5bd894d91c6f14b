"""The models and data that we and the peers train. It imports nothing of ours, so the peers need not."""

import itertools
import os
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

TINY_BATCH = 32
CONV_MICRO_BATCH, CONV_ACCUMULATION = 16, 4
PACED_MICRO_BATCH, PACED_SAVE_EVERY = 8, 50
LARGE_LAYERS, LARGE_WIDTH = 16, 2048


def tiny_model():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def tiny_data(samples):
    return TensorDataset(torch.randn(samples, 64), torch.randint(10, (samples,)))


def conv_model():
    widths, layers = (3, 32, 64, 128, 256), []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 10))


def conv_data():
    return TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(10, (4096,)))


def large_model(layers=LARGE_LAYERS):
    """With AdamW's moments, each layer is 48 MiB of state."""
    norm = nn.LayerNorm(LARGE_WIDTH, elementwise_affine=False)  # Or a deep one would overflow.
    return nn.Sequential(*(one for _ in range(layers) for one in (nn.Linear(LARGE_WIDTH, LARGE_WIDTH), norm)))


def transformer():
    """Eight layers of width 512, with 25M parameters."""
    layers = (nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True, norm_first=True) for _ in range(8))
    return nn.Sequential(*layers)


def fully_sharded(model, blocks_of):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for part in (*blocks_of(model), model):
        fully_shard(part, mesh=mesh)
    return model


def paced_model():
    if layers := int(os.environ["PACED_LAYERS"]):
        return large_model(layers)
    return nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 256))


def paced_loss(model):
    """The sleep stands in for a GPU's work, so that six nodes fit on two cores."""
    inputs = torch.randn(PACED_MICRO_BATCH, next(model.parameters()).shape[1])
    time.sleep(float(os.environ["PACED_SECONDS"]))
    return nn.functional.mse_loss(model(inputs), inputs)


def note_step(step):
    with open(os.environ["STEP_LOG"], "a") as log:  # noqa: PTH123
        log.write(f"{time.time()} {step} {os.getpid()}\n")
