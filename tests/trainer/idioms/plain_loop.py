"""The loop that a user would write around a task: one process, whole batches, and nothing of the trainer."""

import copy
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch.utils.data import default_collate

STEPS, BATCH, VALIDATE_EVERY, VALIDATION_BATCH = 12, 16, 4, 5


@dataclass
class Result:
    rates: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    exported: dict = field(default_factory=dict)


def batches_of(dataset, size):
    edges = range(0, len(dataset), size)
    return [default_collate([dataset[i] for i in range(at, min(at + size, len(dataset)))]) for at in edges]


def train_plainly(task, idiom, recorded=None):
    """`recorded` has the batches of data that draws at random."""
    epoch = math.ceil(len(task.train_data.dataset) / BATCH)
    task.context = SimpleNamespace(step=1, total_steps=STEPS, epoch=0, phase=None)
    idiom.set_modes(task.model)
    made = task.make_optimizer() or idiom.optimizer(task.model)
    phases = made if isinstance(made, dict) else {None: made}
    phases = {name: some if isinstance(some, list) else [some] for name, some in phases.items()}
    optimizers = [optimizer for some in phases.values() for optimizer in some]
    schedulers = [
        one for optimizer in optimizers if (one := (idiom.scheduler or task.make_scheduler)(optimizer))
    ]
    plateaus = [one for one in schedulers if isinstance(one, torch.optim.lr_scheduler.ReduceLROnPlateau)]
    switching = [optimizer for optimizer in optimizers if hasattr(optimizer, "eval")]
    decay, average, result = (
        idiom.train.get("ema"),
        copy.deepcopy(dict(task.model.named_parameters())),
        Result(),
    )

    for step in range(1, STEPS + 1):
        task.context.step, task.context.epoch = step, (step - 1) // epoch
        for optimizer in switching:
            optimizer.train()
        task.before_step(step)
        batch = recorded[step] if recorded else batches_of(task.train_data.dataset, BATCH)[(step - 1) % epoch]
        for task.context.phase, some in phases.items():
            task.model.zero_grad()
            if (loss := idiom.loss(task, copy.deepcopy(batch))) is not None:
                loss.backward()
                if limit := idiom.train.get("clip_grad_norm"):
                    parameters = [p for one in some for group in one.param_groups for p in group["params"]]
                    torch.nn.utils.clip_grad_norm_(parameters, limit)
                for optimizer in some:
                    optimizer.step()
        task.context.phase = None
        task.model.zero_grad()
        rates = [
            g.get("scheduled_lr", g.get("lr")) for optimizer in optimizers for g in optimizer.param_groups
        ]
        result.rates.append({float(rate) for rate in rates if rate is not None})
        for scheduler in schedulers:
            if scheduler not in plateaus:
                scheduler.step()
        task.after_step(step)
        for name, parameter in task.model.named_parameters() if decay else ():
            average[name].data = decay * average[name].data + (1 - decay) * parameter.data

        if step % VALIDATE_EVERY == 0:
            training = copy.deepcopy(dict(task.model.named_parameters()))
            for optimizer in switching:
                optimizer.eval()
            if decay:
                task.model.load_state_dict(average, strict=False)
            result.scores.append(score(task))
            for optimizer in switching:
                optimizer.eval()
            result.exported = copy.deepcopy(task.model.state_dict())
            for optimizer in switching:
                optimizer.train()
            task.model.load_state_dict(training, strict=False)
            for plateau in plateaus:
                plateau.step(result.scores[-1]["loss"])
            task.after_validation(result.scores[-1])
    return result


@torch.no_grad()
def score(task):
    modules = [one for one in vars(task).values() if isinstance(one, torch.nn.Module)]
    modes = {layer: layer.training for module in modules for layer in module.modules()}
    for module in modules:
        module.eval()
    totals = {}
    for batch in batches_of(task.val_data, VALIDATION_BATCH):
        returned = task.evaluate(batch, "default")
        for name, mean in ({"loss": returned} if torch.is_tensor(returned) else returned or {}).items():
            totals[name] = totals.get(name, 0) + mean * len(batch[0]) / len(task.val_data)
    scores = {name: float(value) for name, value in task.summarize(totals, "default").items()}
    for layer, training in modes.items():
        layer.train(training)
    return scores
