"""Work on a stored checkpoint that needs torch. The launcher runs it as a process of its own."""

import argparse
import json
import sys
from pathlib import Path

import torch

from trainer.checkpoint.pretrained import pretrained_part, save_pretrained
from trainer.checkpoint.restore import read_state
from trainer.checkpoint.weights import UNAVERAGED, export, load_weights, read_part, scored_weights
from trainer.config import Config
from trainer.devices.runtime import set_up_process
from trainer.distributed.group import Group
from trainer.errors import ConfigError, FatalError
from trainer.process.loading import build_task
from trainer.process.status import WorkerStatus
from trainer.run.catalog import Catalog, Manifest
from trainer.run.journal import finite_or_none
from trainer.storage import StorageError, open_storage
from trainer.streaming import settings as streaming
from trainer.training.state import TrainState
from trainer.training.validation import validate
from trainer.training.workload import Workload


def evaluate(config: Config, catalog: Catalog, manifest: Manifest) -> dict[str, float]:
    """The scores that validation gives at the checkpoint, on this machine's first GPU or its CPUs."""
    gpus = int(bool(config.resources.gpus and torch.cuda.device_count()))
    resources = config.resources.model_copy(update={"gpus": gpus})
    config = config.model_copy(update={"resources": resources})
    runtime = set_up_process(config, local_rank=0, workers_on_host=1)
    workload = Workload(build_task(config), config, runtime)
    try:
        if not workload.val_sources:
            raise ConfigError("The task has no val_data to evaluate on.")
        saved = read_state(catalog, manifest)
        state = TrainState(workload)
        state.load_for_scoring(saved)
        load_weights(workload.task.model, scored_weights(saved))
        validated = validate(workload, state, Group(device=runtime.device), WorkerStatus())
        assert validated
        return validated.scores
    finally:
        workload.loader.close()


def export_pretrained(config: Config, catalog: Catalog, manifest: Manifest, folder: Path, part: str) -> None:
    """Builds the task, since only its model knows how to describe itself."""
    task = build_task(config)
    model = pretrained_part(task, "model" if part == UNAVERAGED else part)
    try:
        load_weights(model, read_part(catalog, manifest, part)[0], resize_buffers=True)
    except RuntimeError as error:
        raise ConfigError(f"The checkpoint does not fit the model that the task builds. {error}") from error
    save_pretrained(task, model, folder)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=("evaluate", "export", "export-pretrained"))
    parser.add_argument("run")
    parser.add_argument("checkpoint")
    parser.add_argument("output", type=Path)
    parser.add_argument("--part", default="model")
    arguments = parser.parse_args()
    try:
        catalog = Catalog(open_storage(arguments.run))
        manifest = catalog.select(arguments.checkpoint)
        if arguments.action == "export":
            if others := export(catalog, manifest, arguments.output, arguments.part):
                print(f"--part exports what else the checkpoint holds: {', '.join(others)}")
            return 0
        config = Config.model_validate_json(sys.stdin.read())
        streaming.use(streaming.Settings(config.streaming, config.s3, arguments.run))
        if arguments.action == "evaluate":
            arguments.output.write_text(json.dumps(finite_or_none(evaluate(config, catalog, manifest))))
        else:
            export_pretrained(config, catalog, manifest, arguments.output, arguments.part)
    except (FatalError, StorageError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
