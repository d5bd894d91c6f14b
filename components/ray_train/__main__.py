"""The entry point of the Ray job that `launcher submit --scheduler ray` makes."""

import argparse
import contextlib
import math
import os
import sys
from pathlib import Path

import ray

from components.lifecycle import exit_codes
from components.preparation import check_version
from components.ray_train import OUTPUT_VARIABLE
from components.ray_train.driver import fit, worker_resources
from components.ray_train.scripts import run_script
from components.ray_train.secrets import unpack_into_environment
from trainer.config.script import ScriptConfig
from trainer.errors import FatalError
from trainer.run.folder import Submission, open_submission
from trainer.run.liveness import present
from trainer.storage import StorageError


def start_own_ray(submission: Submission) -> None:
    """One with room for the most workers, as `local` starts all nodes whatever the number of cores."""
    config, custom = submission.config, submission.record.spec["ray"]["resources"]
    workers = config.resources.most_workers
    ray.init(
        "local",
        include_dashboard=False,
        num_cpus=math.ceil(worker_resources(config)["CPU"] * workers),
        resources={name: amount * workers for name, amount in custom.items()},
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -P -m components.ray_train", description=__doc__)
    parser.add_argument("run", help="the run's URL or folder")
    parser.add_argument("submission", type=int)
    parser.add_argument("--own-ray", action="store_true", help="start a Ray on this machine")
    arguments = parser.parse_args()
    unpack_into_environment()
    output = os.environ.get(OUTPUT_VARIABLE, "")
    try:
        submission = open_submission(arguments.run, arguments.submission)
        check_version(submission)
        settings = submission.record.spec["ray"]
        with contextlib.ExitStack() as stack:
            if arguments.own_ray:
                stack.enter_context(present(submission, output=output))
                start_own_ray(submission)
            if isinstance(submission.config, ScriptConfig):
                outcome = run_script(submission, worker_resources(submission.config) | settings["resources"])
            else:
                outcome = fit(submission, settings["resources"], settings["resize_every"])
    except (FatalError, StorageError) as error:
        print(error, file=sys.stderr)
        return exit_codes.FAILED
    if outcome.state == "failed":
        return exit_codes.FAILED
    if output:
        Path(output).unlink(missing_ok=True)
    return exit_codes.OVER


if __name__ == "__main__":
    sys.exit(main())
