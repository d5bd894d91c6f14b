import pytest
import torch
from torch import nn

from trainer.config.model import Optimizer, Schedule
from trainer.errors import ConfigError
from trainer.training.optimizers import build_optimizer, parameter_groups, quickest_step, rate_factor


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.775, 0.55, 0.325]),
        ("cosine", [0.5, 1, 1, 0.868198, 0.55, 0.231802]),
        ("polynomial", [0.5, 1, 1, 0.794701, 0.582298, 0.358457]),
    ],
)
def test_a_schedule_warms_up_and_then_decays_towards_its_floor(name, expected):
    schedule = Schedule(name=name) if name == "constant" else Schedule(name=name, floor=0.1)
    assert [rate_factor(schedule, step, 2, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-6)


def model():
    return nn.ModuleDict({"backbone": nn.Linear(2, 2), "norm": nn.LayerNorm((2, 2)), "head": nn.Linear(2, 2)})


def settings_by_name(**settings):
    network = model()
    names = {parameter: name for name, parameter in network.named_parameters()}
    groups = parameter_groups(network, Optimizer(**settings))
    return {names[p]: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}


def test_groups_have_their_own_rate_and_decay_and_biases_and_norms_do_not_decay():
    assert settings_by_name(
        lr=1, weight_decay=0.5, groups=[{"match": "backbone.*", "lr": 0.1, "weight_decay": 0.2}]
    ) == {
        "backbone.weight": (0.1, 0.2),
        "backbone.bias": (0.1, 0),
        "norm.weight": (1, 0),
        "norm.bias": (1, 0),
        "head.weight": (1, 0.5),
        "head.bias": (1, 0),
    }
    assert settings_by_name(lr=1, decay_biases_and_norms=True)["head.bias"] == (1, 0.01)
    assert settings_by_name(name="sgd", lr=1)["head.weight"] == (1, 0)


def test_a_pattern_that_matches_nothing_is_an_error_that_shows_real_names():
    with pytest.raises(ConfigError, match=r"'encoder\.\*' matches no .* backbone\.weight"):
        settings_by_name(groups=[{"match": "encoder.*"}])


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd"])
@pytest.mark.parametrize("head_type", [torch.float32, torch.float64])
def test_the_quickest_step_has_the_bits_of_torchs_own_also_for_a_head_that_rests(name, head_type):
    def train(step_of):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3, dtype=head_type)])
        optimizer = build_optimizer(model, Optimizer(name=name, lr=0.1, weight_decay=0.2))
        step = step_of(optimizer)
        for heads in ([0], [0], [0, 1], [1], [0], [0, 1]):
            for head in heads:
                model[head](torch.randn(4, 5, dtype=model[head].bias.dtype)).square().sum().backward()
            step()
            optimizer.zero_grad()
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(train(quickest_step), train(lambda optimizer: optimizer.step), rtol=0, atol=0)
