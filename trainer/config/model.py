"""The keys of a spec that every scheduler shares. The reference and the JSON Schema come from here."""

import os
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from trainer.config.credentials import WEBHOOK_VARIABLE, secrets_among
from trainer.config.section import Inside
from trainer.config.section import Section as Section
from trainer.config.tasks import RECIPES, check_task_name, split_task
from trainer.config.units import (
    Bytes,
    Duration,
    Gpus,
    Interval,
    Length,
    NodeRange,
    Nodes,
    Period,
    Seconds,
    Warmup,
)
from trainer.config.values import Arguments, Endpoint, Location, RunName, Variables, Webhook

_Beta = Annotated[float, Field(ge=0, lt=1)]
_Text = Annotated[str, Field(min_length=1)]


TaskName = Annotated[str, AfterValidator(check_task_name)]
_PROFILE_VARIABLE = "TRAINER_S3_PROFILE"
"""Unlike AWS_PROFILE, it outranks keys in the environment."""


class S3(Section):
    """How to reach an `s3://` storage. Credentials come from the usual AWS chain, never from the spec."""

    endpoint: Endpoint | None = None
    """The URL of an S3-compatible store. Default: `AWS_ENDPOINT_URL`, else AWS."""
    region: str | None = None
    """Default: the profile's or the environment's."""
    profile: str | None = None
    """A profile of the AWS config files."""

    @classmethod
    def inherited(cls) -> "S3":
        """In a process that was given `environment()`. boto3 reads the other variables by itself."""
        return cls(profile=os.environ.get(_PROFILE_VARIABLE))

    def environment(self) -> dict[str, str]:
        """The variables that give another process these settings."""
        pairs = {
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_DEFAULT_REGION": self.region,
            _PROFILE_VARIABLE: self.profile,
        }
        return {name: value for name, value in pairs.items() if value}


class Resources(Section):
    """The machines. Everything but `nodes` is per node."""

    nodes: Nodes = NodeRange(1, 1)
    """A number, or `min-max` for an elastic run."""
    gpus: Gpus = 0
    """GPUs. With 0, training runs on CPUs. `auto` takes what this box or container has, perhaps none."""
    cpus: PositiveFloat | None = None
    """CPU cores to request."""
    memory: Bytes | None = None
    """Memory to request, such as `32Gi`."""
    workers: PositiveInt | None = None
    """Training processes. Default: one per GPU, else 1. If `auto` finds fewer GPUs, one for each."""

    @field_validator("workers")
    @classmethod
    def _have_a_gpu_each(cls, workers: int | None, info: ValidationInfo) -> int | None:
        gpus = info.data.get("gpus")
        if workers and isinstance(gpus, int) and workers > gpus > 0:
            raise ValueError(f"each worker needs a GPU of its own; use at most {gpus}, or raise `gpus`")
        return workers

    @property
    def gpus_per_node(self) -> int:
        """An `auto` that no box has settled is 0, since a cluster gives only the GPUs that are asked for."""
        return 0 if self.gpus == "auto" else self.gpus

    @property
    def workers_per_node(self) -> int:
        return self.workers or self.gpus_per_node or 1

    @property
    def most_workers(self) -> int:
        return self.nodes.max * self.workers_per_node


class ParameterGroup(Section):
    """Parameters with a rate or decay of their own. A parameter joins the first group that matches it."""

    match: _Text
    """A shell-style pattern over parameter names, such as `backbone.*`. It must match something."""
    lr: NonNegativeFloat | None = None
    """Default: the optimizer's."""
    weight_decay: NonNegativeFloat | None = None
    """Default: the optimizer's."""
    muon: bool | None = None
    """Under `muon`, whether the group's matrices are Muon's or AdamW's."""


class Optimizer(Section):
    """The update rule, unless the task has `make_optimizer`."""

    shorthand = "name"

    name: Literal["sgd", "adam", "adamw", "adamax", "muon"] = "adamw"
    """The algorithm. `muon` leaves embeddings, the output layer and all that is no matrix to AdamW."""
    lr: NonNegativeFloat = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegativeFloat | None = None
    """Default: 0.01 for `adamw` and `muon`, else 0."""
    decay_biases_and_norms: bool = False
    """Whether biases, norm layers and other one-dimensional parameters decay too."""
    momentum: NonNegativeFloat = 0.0
    """For `sgd`, and for `muon`, where 0 stands for 0.95."""
    nesterov: bool = False
    """For `sgd` with momentum."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """For the Adam family."""
    eps: PositiveFloat = 1e-8
    """For the Adam family."""
    groups: tuple[ParameterGroup, ...] = ()
    """Parameters with a rate or decay of their own."""

    @field_validator("momentum", "nesterov", "betas", "eps")
    @classmethod
    def _belongs_to_the_algorithm(cls, value: Any, info: ValidationInfo) -> Any:
        name, option = info.data.get("name"), str(info.field_name)
        if name is None or value == cls.model_fields[option].default:
            return value
        if (option in ("momentum", "nesterov")) != (name == "sgd") and (name, option) != ("muon", "momentum"):
            owner = "adam, adamw or adamax" if name == "sgd" else "sgd"
            raise ValueError(f"{name} has no such option; remove it, or set `name` to {owner}")
        if option == "nesterov" and info.data.get("momentum") == 0:
            raise ValueError("needs momentum; add `momentum: 0.9`, say")
        return value

    @field_validator("groups")
    @classmethod
    def _choose_muon_under_muon(
        cls, groups: tuple[ParameterGroup, ...], info: ValidationInfo
    ) -> tuple[ParameterGroup, ...]:
        for index, group in enumerate(groups):
            if group.muon and info.data.get("name", "muon") != "muon":
                raise Inside({(index, "muon"): "needs `name: muon`; set that, or remove this"})
        return groups


class Schedule(Section):
    """How the learning rate moves, update by update."""

    shorthand = "name"

    name: Literal["constant", "cosine", "linear", "polynomial", "wsd"] = "constant"
    """The shape after the warm-up. `wsd` stays at the peak, and falls linearly during `decay`."""
    warmup: Warmup | None = None
    """How long the rate takes to rise linearly to its peak."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Where the decay ends, as a share of the peak rate, from 0 to 1."""
    power: PositiveFloat = 0.9
    """For `polynomial`."""
    decay: Length | None = None
    """For `wsd`: how long the rate falls at the run's end. Default: 10%."""
    scale: PositiveFloat = 1.0
    """Multiplies every rate, also those of a task's own optimizer and scheduler."""

    @field_validator("decay")
    @classmethod
    def _belongs_to_wsd(cls, decay: Interval | None, info: ValidationInfo) -> Interval | None:
        if decay and info.data.get("name", "wsd") != "wsd":
            raise ValueError("is only for `name: wsd`; set that, or remove this")
        return decay


class Train(Section):
    """What is computed."""

    duration: Duration
    """How long to train: `10 epochs`, `5000 steps`, `2M samples` or `2B tokens`."""
    batch_size: PositiveInt
    """Samples per update, over all workers."""
    micro_batch_size: PositiveInt | None = None
    """The most samples per forward pass. Default: `batch_size` / most workers, fixed at the first submit."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides initial weights, sample order, augmentation and dropout."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16 where it is native, else fp16."""
    bitwise: bool = False
    """Gives the same bits at any number of workers, on the same kind of hardware and software."""
    balance: bool | None = None
    """Gives slow workers fewer micro-batches. Default: with `bitwise`, since it changes the rounding."""
    shards: PositiveInt = 1
    """How many workers hold [one copy of the model](sharding.md) and its optimizer's state between them."""
    blocks: tuple[_Text, ...] | None = None
    """With `shards`: the modules that are gathered one at a time, as patterns over their names or classes.
    Default: the members of `ModuleList`s, and those that a Hugging Face model names."""
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of a moving average of the weights, which validation, `best` and `export` then use."""
    allow_new_data: bool = False
    """Lets a resume go on with other sources, lengths or weights. Pass it with `--set`, for that submit."""
    drop_last: bool = False
    """Leaves out an epoch's last step if it would be short."""
    clip_grad_norm: PositiveFloat | None = None
    """The largest norm of the whole gradient."""
    channels_last: bool = False
    """Keeps the model's and the batches' 4-D tensors in channels-last layout."""
    tf32: bool | None = None
    """Whether a GPU may round fp32 products to TF32. Default: torch's, which is only in convolutions."""
    cudnn_benchmark: bool = False
    """Lets cuDNN time its kernels and take the fastest. A resume may then differ in the last bits."""
    compile: bool = False
    """Runs the task's `loss` or `encode` through `torch.compile`."""
    init_from: Location | None = None
    """Starting weights: another run, a Hugging Face folder, or a `.safetensors`, `.pt` or `.ckpt` file.
    Ignored on a resume."""
    loader_workers: NonNegativeInt | None = None
    """Data-loading processes per worker. Default: up to 4 beside a GPU, 0 on CPUs."""
    threads: PositiveInt | None = None
    """Compute threads per worker. Default: its share of the cores, or 1 with `bitwise`."""

    @field_validator("micro_batch_size")
    @classmethod
    def _fits_in_the_batch(cls, size: int | None, info: ValidationInfo) -> int | None:
        batch_size = info.data.get("batch_size")
        if size and batch_size and size > batch_size:
            raise ValueError(f"is larger than `batch_size`, the whole update; use at most {batch_size}")
        return size

    @field_validator("shards")
    @classmethod
    def _is_not_balanced(cls, shards: int, info: ValidationInfo) -> int:
        if shards > 1 and info.data.get("balance"):
            raise ValueError("cannot go with `balance`, since a replica's workers keep in step; remove that")
        return shards

    @field_validator("optimizer")
    @classmethod
    def _works_on_shards(cls, optimizer: Optimizer, info: ValidationInfo) -> Optimizer:
        if optimizer.name == "muon" and info.data.get("shards", 1) > 1:
            raise Inside({("name",): "muon needs whole matrices, and so cannot go with `shards`; use adamw"})
        return optimizer

    @field_validator("schedule")
    @classmethod
    def _fits_in_the_run(cls, schedule: Schedule, info: ValidationInfo) -> Schedule:
        duration = info.data.get("duration")
        for key, part in (("warmup", schedule.warmup), ("decay", schedule.decay)):
            if part and duration and part.unit == duration.unit and part.amount > duration.amount:
                raise Inside({(key,): f"is longer than the whole run ({duration}); shorten it"})
        return schedule

    @field_validator("compile", "cudnn_benchmark")
    @classmethod
    def _is_not_bitwise(cls, is_on: bool, info: ValidationInfo) -> bool:
        if is_on and info.data.get("bitwise"):
            reason = {
                "compile": "which graphs get compiled depends on what each worker has seen",
                "cudnn_benchmark": "which kernel is fastest differs from worker to worker",
            }[str(info.field_name)]
            raise ValueError(f"cannot go with `bitwise`, since {reason}; turn one of them off")
        return is_on


class Best(Section):
    """A score whose best checkpoint is kept."""

    metric: _Text
    """The score's name, as `<set>/<score>` for a named validation set."""
    mode: Literal["max", "min"]
    """Which way is better."""


class EarlyStop(Section):
    """Ends the run when none of the `best` scores improves any more."""

    patience: PositiveInt
    """How many validations in a row may bring no improvement."""
    min_duration: Warmup | None = None
    """Never stops before this."""


class Validation(Section):
    """When and how to score `val_data`. It always runs at the end."""

    every: Length | None = None
    """Steps, epochs, samples or tokens between validations."""
    at_start: bool = False
    """Also validates before step 1."""
    batch_size: PositiveInt | None = None
    """Default: `train.micro_batch_size`."""
    max_samples: PositiveInt | None = None
    """Scores only this many evenly spaced samples of each set, the same ones each time."""
    best: tuple[Best, ...] = ()
    """Scores whose best checkpoints are kept."""
    early_stop: EarlyStop | None = None

    @field_validator("best")
    @classmethod
    def _names_each_score_once(cls, best: tuple[Best, ...]) -> tuple[Best, ...]:
        seen: set[str] = set()
        for index, score in enumerate(best):
            if score.metric in seen:
                raise Inside({(index, "metric"): f"{score.metric!r} is listed twice; keep one"})
            seen.add(score.metric)
        return best

    @field_validator("early_stop")
    @classmethod
    def _has_scores_to_watch(cls, early_stop: EarlyStop | None, info: ValidationInfo) -> EarlyStop | None:
        examples = {"best": "`best: [{metric: loss, mode: min}]`", "every": "`every: 1 epoch`"}
        lacking = [example for key, example in examples.items() if not info.data.get(key, True)]
        if early_stop and lacking:
            raise ValueError(f"needs scores to watch during the run; add {' and '.join(lacking)}, say")
        return early_stop


class Checkpoint(Section):
    """When to save and what to keep. A run always saves at its end, and when asked to stop."""

    every: Period = Interval(Fraction(300), "seconds")
    """A time, or steps, epochs, samples or tokens."""
    keep: PositiveInt = 3
    """How many recent checkpoints stay, beside the best and the permanent ones."""
    permanent_every: Length | None = None
    """Steps, epochs, samples or tokens between checkpoints that are never deleted."""
    max_age: Seconds = 3600.0
    """The run fails once saves have been waiting this long for the storage."""


class Recovery(Section):
    """How failures are noticed and how many are forgiven."""

    max_failures: NonNegativeInt = 3
    """Crashes forgiven without real progress between them. Resizes and preemptions never count."""
    hang_timeout: Seconds = 300.0
    """How long one micro-batch, or the wait for it, may take before the worker is replaced."""
    slow_timeout: Seconds = 3600.0
    """The same for what may be slow: building the task, a first step, a validation batch, a restore."""
    heartbeat_timeout: Seconds = 5.0
    """How long a node may be silent, or a worker frozen, before it is dropped. Unless this is raised above
    5 s, a node that holds up a step may be dropped after 2 s."""
    join_window: Seconds = 5.0
    """How long a starting run that has its minimum of nodes waits for another."""
    min_nodes_timeout: Seconds = 1800.0
    """How long nodes below the minimum wait for another before the run fails."""
    grace_period: Seconds = 120.0
    """How long a node may take to finish its step and save when asked to stop, or its save after an error."""
    compare_nodes: bool = True
    """Whether a node whose modules or samples differ from the others' is kept out."""
    audit_every: Length | None = None
    """Steps, epochs, samples or tokens between steps that are computed twice, to find a faulty device."""

    @property
    def collective_timeout(self) -> float:
        """Longer than a peer may rightly take, since hangs are found by other means."""
        return 4 * max(self.hang_timeout, self.slow_timeout)


class Streaming(Section):
    """Where `Shards` and `Tokens` keep things. None of it changes the result."""

    cache_size: Bytes = 32 * 2**30
    """The most that a node keeps on its disk. It never takes more than half of the free space either."""
    cache_dir: _Text | None = None
    """A folder on each node's own disk. `$NAME` is read on the node. Default: one in `TMPDIR`."""
    prepared: Location | None = None
    """Where indexes and tokenised text are kept for later runs. Default: `.datasets` in `storage`."""


class Wandb(Section):
    """Copies the history to Weights & Biases. It needs the `wandb` extra, and `WANDB_API_KEY` in `env`."""

    shorthand = "project"

    project: _Text | None = None
    """Default: `WANDB_PROJECT`, else W&B's own."""
    entity: _Text | None = None
    """The team or user. Default: `WANDB_ENTITY`, else the key's."""


class Logging(Section):
    """What is recorded."""

    every: Length = Interval(Fraction(50), "steps")
    """Steps, epochs, samples or tokens per history row and console summary."""
    tensorboard: bool = False
    """Copies the history to `tensorboard/` in the run's folder. It needs the `tensorboard` extra."""
    wandb: Wandb | None = None


class Metrics(Section):
    """The Prometheus endpoint of each node, and what model FLOPs utilisation (MFU) is measured with."""

    port: Annotated[int, Field(ge=0, le=65535)] = 9400
    """Its port. If that is taken, or with 0, a node takes a free one, which `launcher monitor` finds."""
    address: _Text | None = None
    """What it listens on. Default: loopback for a run on one box, else every interface."""
    peak_tflops: PositiveFloat | None = None
    """One worker's peak rate, in 10¹² FLOP/s. Default: its GPU's dense 16-bit rate, if that is known."""
    flops_per_sample: PositiveFloat | None = None
    """Of the forward and backward pass. Default: what torch's FLOP counter finds."""


class Notify(Section):
    """Where to [post](monitoring.md#notifications) when the run ends, fails or sets a node aside."""

    webhook: Webhook | None = Field(default=None, repr=False)
    """A URL that takes Slack's format, such as `${env:HOOK_URL}`. It is a secret. Empty turns it off."""


class RunConfig(Section):
    """The keys of any run. One that trains a task has a `Config`, and one with a script a `ScriptConfig`."""

    name: RunName
    """The run's name, and its folder's."""
    storage: Location = "runs"
    """A directory, relative to the spec, or `s3://bucket/prefix`."""
    s3: S3 = S3()
    env: Variables = Field(default={}, repr=False)
    """Environment variables of the workers."""
    resources: Resources = Resources()
    recovery: Recovery = Recovery()
    metrics: Metrics = Metrics()
    notify: Notify = Notify()

    @property
    def run_url(self) -> str:
        return f"{self.storage.rstrip('/')}/{self.name}"

    @property
    def fewest_nodes(self) -> int:
        """With which the run can train."""
        return self.resources.nodes.min

    def secrets(self) -> dict[str, str]:
        """What `stored` leaves out, as variables for a scheduler to pass another way."""
        webhook = {WEBHOOK_VARIABLE: self.notify.webhook} if self.notify.webhook else {}
        return secrets_among(self.env) | webhook

    def stored(self) -> dict[str, Any]:
        """Everything but the secrets, as JSON data that `model_validate` takes back."""
        return self.model_dump(mode="json", exclude={"env": set(self.secrets()), "notify": True})


class Config(RunConfig):
    """A run that trains a task."""

    task: TaskName
    args: Arguments = Field(default={})
    train: Train
    validation: Validation = Validation()
    checkpoint: Checkpoint = Checkpoint()
    logging: Logging = Logging()
    streaming: Streaming = Streaming()

    @property
    def fewest_nodes(self) -> int:
        return max(self.resources.nodes.min, -(-self.train.shards // self.resources.workers_per_node))

    @property
    def entry_file(self) -> Path | None:
        """The file that the workers run, unless the task is a module's or a recipe."""
        home = split_task(self.task)[0]
        return Path(home) if home.endswith(".py") else None

    @property
    def initial_weights(self) -> str | None:
        return self.train.init_from

    @property
    def entry_module(self) -> str | None:
        return None if self.entry_file or self.task in RECIPES else split_task(self.task)[0]

    def with_entry(self, file: Path) -> Self:
        return self.model_copy(update={"task": f"{file}:{split_task(self.task)[1]}"})
