"""The new forms under our own agent, where a lost worker's state is handed to its replacement."""

import pytest

from trainer.checkpoint.compare import compare

EVERYTHING = """

class Everything(Task):
    '''Two phases with a joint loss, a wrapped optimizer, schedulers, unfreezing and a copy with state.'''

    def __init__(self, notes, faults):
        self.probe = Probe(notes, faults)
        self.model = nn.ModuleDict({"body": Network(8, 0), "critic": nn.Linear(CLASSES, 1)})
        self.model["body"].embed.requires_grad_(False)
        self.copy = torch.optim.swa_utils.AveragedModel(self.model["critic"])
        weights = torch.arange(50)
        self.train_data = Source(Sequences(50, 1, augment=True), sample_weights=weights)
        self.val_data = Sequences(12, 3, augment=False)

    def make_optimizer(self):
        from schedulefree import ScheduleFreeWrapper

        self.critics = torch.optim.Adam(self.model["critic"].parameters(), 0.01)
        wrapped = ScheduleFreeWrapper(torch.optim.SGD(self.model["body"].parameters()))
        return {"critic": self.critics, "body": wrapped}

    def make_scheduler(self, optimizer):
        if optimizer is self.critics:
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=10)
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    def before_step(self, step):
        if step == 3:
            self.model["body"].embed.requires_grad_(True)

    def encode(self, batch, source):
        self.probe.misbehave(self.context.phase, self.context.step)
        return {"scores": self.model["critic"](self.model["body"](batch["pair"][0], "first"))}

    def joint_loss(self, encoded, source):
        return (encoded["scores"].var() - int(self.context.phase == "body")).square()

    def after_step(self, step):
        self.copy.update_parameters(self.model["critic"])
        self.probe.note("steps", step, os.getpid(), time.time())

    def after_validation(self, scores):
        self.plateau.step(scores["loss"])
"""


@pytest.mark.services
def test_a_death_between_two_phases_loses_no_step_and_changes_no_bit(make_run):
    settings = {"task": "probe.py:Everything", "train": {"ema": 0.9}, "validation": {"every": "4 steps"}}
    faults = [{"at": "body", "step": 6, "do": "kill"}]
    calm = make_run(steps=24, args={"faults": []}, **settings)
    run = make_run(steps=24, held=True, args={"faults": faults}, resources={"workers": 3}, **settings)
    for one in (calm, run):
        one.append_to_task(EVERYTHING)
        one.start()
    run.wait_for(run.faults_fired, "the kill")
    run.wait_for_workers(3)
    run.finish()
    calm.finish()

    assert (run.steps_lost(), run.events("restored")) == (0, [])
    assert len({pid for _, pid, _ in run.noted_steps()}) == 4
    assert compare(calm.folder.url, run.folder.url)["differing"] == []
    scores = run.launcher("evaluate", "--json").stdout
    assert f"{run.status().validation['loss']:.4f}"[:-1] in scores
    assert "unaveraged, probe, copy" in run.launcher("export", "-o", run.root / "model.safetensors").stderr
    assert "Its parts are" in run.launcher("export", "-o", run.root / "x", "--part", "ema", expect=2).stderr
