"""Trains a submission in this process, which saves the seconds that a node takes to start."""

from launcher.schedulers.standalone import StandaloneScheduler
from trainer.distributed.engine_group import engine_group
from trainer.process.loading import seed_construction
from trainer.standalone.borrowing import process_left_as_it_was
from trainer.standalone.training import train_in_group


class Idle(StandaloneScheduler):
    """Admits a submission, and starts nothing."""

    def check(self, launch):
        pass

    def submit(self, launch, submission):
        return {}


def train(submission, kind):
    def make_task(config):
        seed_construction(config)
        return kind(**config.args)

    with process_left_as_it_was(), engine_group(submission.task_config) as (group, runtime):
        return train_in_group(submission, group, runtime, make_task)
