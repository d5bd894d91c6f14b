"""A task with everything that makes a result depend on the cluster, which can also misbehave on cue.

It has dropout, BatchNorm, augmentation from three generators, two heads of which each source uses one,
ragged token counts with wholly masked micro-batches, and an EMA outside the model. It imports nothing from
the tests, so it also runs in a container.
"""

import copy
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from trainer import Source, Task

WIDTH, TOKENS, CLASSES, IGNORED = 6, 5, 4, -100


class Sequences(torch.utils.data.Dataset):
    def __init__(self, length, seed, augment):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randn(length, TOKENS, WIDTH, generator=generator)
        self.targets = self.inputs[..., :CLASSES].argmax(-1)
        kept = torch.randint(-3, TOKENS + 1, (length, 1), generator=generator)
        self.targets[torch.arange(TOKENS) >= kept] = IGNORED
        self.augment = augment

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        if self.augment:
            inputs = (
                inputs * random.uniform(0.9, 1.1)
                + np.random.normal(0, 0.05)
                + 0.05 * torch.randn_like(inputs)
            )
        return {"id": index, "name": f"sample {index}", "pair": (inputs, self.targets[index])}


class Network(nn.Module):
    def __init__(self, hidden, ballast):
        super().__init__()
        self.embed = nn.Linear(WIDTH, hidden, bias=False)
        self.norm = nn.BatchNorm1d(hidden)
        self.dropout = nn.Dropout(0.2)
        self.heads = nn.ModuleDict({name: nn.Linear(hidden, CLASSES) for name in ("first", "second")})
        self.ballast = nn.ParameterList(nn.Parameter(torch.randn(2**18), False) for _ in range(ballast))

    def forward(self, inputs, head):
        hidden = self.norm(self.embed(inputs.flatten(0, 1))).tanh()
        return self.heads[head](self.dropout(hidden)).unflatten(0, inputs.shape[:2])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(width, 37), nn.Linear(37, width)

    def forward(self, hidden):
        hidden = hidden + functional.scaled_dot_product_attention(
            *self.qkv(self.norms[0](hidden)).chunk(3, -1)
        )
        return hidden + functional.dropout(
            self.down(self.up(self.norms[1](hidden)).relu_()), 0.1, self.training
        )


class Transformer(Network):
    """Its sizes are awkward to cut: odd ones, a single row, and a lone number."""

    def __init__(self, hidden, ballast, blocks):
        super().__init__(hidden, ballast)
        self.blocks = nn.ModuleList(Block(hidden) for _ in range(blocks))
        self.echo, self.gate = nn.Linear(WIDTH, hidden, bias=False), nn.Linear(hidden, 1)
        self.echo.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.ones(()))
        self.run_block = lambda block, hidden: block(hidden)

    def forward(self, inputs, head):
        hidden = self.norm(self.embed(inputs.flatten(0, 1))).unflatten(0, inputs.shape[:2])
        for block in self.blocks:
            hidden = self.run_block(block, hidden)
        hidden = hidden + self.gate(hidden).sigmoid() * self.echo(inputs)
        return self.heads[head](self.dropout(hidden)) * self.temperature


class Probe(Task):
    """
    notes: a folder where it records each step.
    faults: dicts of `at` (init, loss, evaluate, state_dict, load_state_dict), `step`, `do` (kill, raise, nan,
        hang, sleep, eat_memory), and optionally `times` (1) and `seconds`.
    blocks: makes it a transformer, whose faults may also be at forward and backward, between two blocks.
    ballast: MiB of frozen weights, to make checkpoints large.
    """

    def __init__(self, notes=None, faults=(), samples=50, hidden=8, ballast=0, note_samples=False, blocks=0):
        self.notes = Path(notes) if notes else None
        self.faults, self.note_samples = faults, note_samples
        self.step = 0
        self.misbehave("init", 0)
        self.model = Transformer(hidden, ballast, blocks) if blocks else Network(hidden, ballast)
        if blocks and faults:
            self.model.blocks[1].register_forward_pre_hook(self.between_blocks)
        self.average = copy.deepcopy(self.model.embed).requires_grad_(False)
        self.train_data = {
            "first": Source(Sequences(samples, 1, augment=True), weight=2),
            "second": Source(Sequences(23, 2, augment=True), batch_size=5),
        }
        self.val_data = Sequences(37, 3, augment=False)

    def between_blocks(self, _, inputs):
        if inputs[0].requires_grad:
            self.misbehave("forward", step := self.step + 1)
            inputs[0].register_hook(lambda _: self.misbehave("backward", step) and None)

    def count(self, batch, source):
        return (batch["pair"][1] != IGNORED).sum()

    def loss(self, batch, source):
        inputs, targets = batch["pair"]
        if self.note_samples:
            self.note("samples", self.step + 1, source, *batch["id"].tolist())
        logits = self.model(inputs, source)
        loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
        if self.misbehave("loss", self.step + 1) == "nan":
            loss = loss * float("nan")
        return {"loss": loss, "confidence": logits.softmax(-1).amax(-1).mean()}

    def evaluate(self, batch, source):
        inputs, targets = batch["pair"]
        logits = self.model(inputs, "first")
        loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
        if self.misbehave("evaluate", self.step) == "nan":
            loss = loss * float("nan")
        return {"loss": loss, "id": batch["id"], "name": batch["name"], "noise": torch.rand(len(inputs))}

    def summarize(self, columns, source):
        in_order = (
            columns["id"].tolist() == list(range(37)) == [int(name.split()[1]) for name in columns["name"]]
        )
        return {
            "loss": columns["loss"],
            "samples": len(columns["id"]),
            "each_once": in_order,
            "noise": columns["noise"].mean(),
            "average": self.average.weight.sum(),
        }

    def after_step(self, step):
        self.step = step
        self.average.weight.lerp_(self.model.embed.weight.detach(), 0.1)
        self.note("steps", step, os.getpid(), time.time())

    def state_dict(self):
        self.misbehave("state_dict", self.step)
        return {"step": self.step, "average": self.average.state_dict()}

    def load_state_dict(self, state):
        self.misbehave("load_state_dict", None)
        self.step = state["step"]
        self.average.load_state_dict(state["average"])

    def note(self, name, *words):
        if self.notes:
            with (self.notes / name).open("a") as file:
                file.write(" ".join(map(str, words)) + "\n")

    def misbehave(self, place, step):
        for index, fault in enumerate(self.faults):
            if fault["at"] == place and fault.get("step", step) == step and self.claim(index, fault):
                return act_out(fault)
        return None

    def claim(self, index, fault):
        """Whether the fault has a firing left, among all workers of all submissions."""
        for firing in range(fault.get("times", 1) if self.notes else 10**9):
            try:
                if self.notes:
                    (self.notes / f"fired-{index}-{firing}").touch(exist_ok=False)
            except FileExistsError:
                continue
            return True
        return False


def act_out(fault):
    match fault["do"]:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise ValueError("the probe was told to fail")
        case "hang" | "sleep":
            time.sleep(fault.get("seconds", 3600))
        case "eat_memory":
            eaten = []
            while len(eaten) < 128:
                eaten.append(torch.ones(2**23))
    return fault["do"]
