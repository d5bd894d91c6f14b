"""The paced task, for nodes that share nothing with the test but the run's folder."""

import os
import time

from paced import Paced

from trainer.storage import open_storage


class Gated(Paced):
    """Logs every step. With a `pause`, it gets ever slower until the run's folder has a `release/` object."""

    def __init__(self, steps: int, pause: float):
        super().__init__(pause)
        self.steps, self.folder = steps, open_storage(os.environ["LAUNCHER_RUN"])

    def after_step(self, step):
        print(f"completed step {step} at {time.time()}")
        if self.pause and self.folder.list("release"):
            self.pause = 0
        time.sleep(self.pause * self.steps / max(1, self.steps - step))
