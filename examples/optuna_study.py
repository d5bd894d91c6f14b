"""An Optuna study whose trials are runs: `python examples/optuna_study.py SPEC [TRIALS] [SCHEDULER]`.

It needs `pip install optuna`, and a spec whose task has the score `accuracy`, such as digits.yaml.
"""

import sys

import optuna

import launcher


def study(spec, trials=10, scheduler="local"):
    def objective(trial):
        overrides = {
            "train.optimizer.lr": trial.suggest_float("lr", 1e-4, 1e-1, log=True),
            "train.optimizer.weight_decay": trial.suggest_float("weight_decay", 0.0, 0.1),
        }
        run = launcher.submit(spec, overrides, name=f"optuna-{trial.number}", scheduler=scheduler)
        trial.set_user_attr("run", run.url)
        reported = 0
        while True:
            try:
                status = run.wait(timeout=1)
            except TimeoutError:
                status = None
            for row in run.history("validation")[reported:]:
                trial.report(row["scores"]["accuracy"], reported := reported + 1)
            if status:
                break
            if trial.should_prune():
                run.cancel()
                raise optuna.TrialPruned
        if status.state != "succeeded":
            raise RuntimeError(f"{run.name} {status.state}: {status.error}")
        return status.validation["accuracy"]

    # With a seed, running this again asks for the same settings, and finds the finished runs.
    found = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    found.optimize(objective, n_trials=int(trials), catch=RuntimeError)
    return found


if __name__ == "__main__":
    best = study(*sys.argv[1:]).best_trial
    print(f"Best: accuracy {best.value:.4f} with {best.params}, in {best.user_attrs['run']}")
