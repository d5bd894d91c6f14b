import pytest
import torch

from tests.support.lpips_weights import write_lpips_weights
from tests.support.recipe_files import batch_of, scores_of, truncate, write_photos
from trainer.errors import ConfigError
from trainer.recipes.masked_autoencoder import MaskedAutoencoder
from trainer.recipes.models.transformer import patchify, unpatchify

SMALL = {"width": 8, "depth": 1, "heads": 2, "decoder_width": 8, "decoder_depth": 1, "decoder_heads": 2}


@pytest.fixture
def build(tmp_path):
    photos = write_photos(tmp_path / "photos")
    return lambda **options: MaskedAutoencoder(
        photos, photos, image_size=32, patch_size=8, **SMALL, **options
    )


class Fixed(torch.nn.Module):
    """Predicts `patches`, and nonsense where it can see."""

    def __init__(self, patches):
        super().__init__()
        self.patches = patches

    def forward(self, images, visible):
        self.visible = visible
        return self.patches.scatter(1, visible[..., None].expand(-1, -1, 192), 99.0)


def test_the_network_cannot_see_hidden_patches(build):
    model, images, visible = build().model, torch.rand(1, 3, 32, 32), torch.tensor([[9, 2, 5]])
    changed = torch.rand(1, 16, 192).index_copy(1, visible[0], patchify(images, 8)[:, visible[0]])
    assert torch.equal(model(images, visible), model(unpatchify(changed, 8), visible))
    assert not torch.equal(model(images, visible), model(1 - images, visible))


@pytest.mark.parametrize("normalize", [False, True])
def test_only_hidden_patches_count(build, normalize):
    task = build(normalize_patches=normalize, loss={"mse": 1, "ssim": 1, "gradient": 1})
    patches = patchify(batch_of(task.val_data), 8)
    if normalize:
        patches = (patches - patches.mean(2, keepdim=True)) / patches.std(2, keepdim=True)
    task.model = Fixed(patches)
    assert scores_of(task)["loss"] == pytest.approx(0, abs=1e-4)
    assert task.model.visible.shape == (3, 4)


def test_the_baseline_is_the_error_of_predicting_the_mean_patch(build):
    task = build()
    patches = patchify(batch_of(task.val_data), 8)
    task.model = Fixed(patches)
    torch.manual_seed(1)
    baseline = scores_of(task)["mean_patch_mse"]
    hidden = torch.ones(3, 16, dtype=torch.bool).scatter(1, task.model.visible, False)
    task.model = Fixed(patches[hidden].mean(0).expand_as(patches))
    torch.manual_seed(1)
    assert scores_of(task)["mse"] == pytest.approx(baseline, rel=1e-4)


def test_each_term_of_the_combined_loss_is_reported_weighted_and_trains(build, tmp_path):
    backbone, heads = write_lpips_weights(tmp_path, "alex")
    weights = {"mse": 1, "ssim": 0.5, "lpips": 0.25, "gradient": 2}
    task = build(loss=weights, lpips_network="alex", lpips_backbone=backbone, lpips_heads=heads)
    terms = task.loss(batch_of(task.train_data), "default")
    total = terms.pop("loss")
    assert list(terms) == ["mse", "ssim_loss", "lpips", "gradient"]
    torch.testing.assert_close(
        total, sum(w * t for w, t in zip(weights.values(), terms.values(), strict=True))
    )
    for term in terms.values():
        assert torch.autograd.grad(term, task.model.head.weight, retain_graph=True)[0].any()


def test_an_unchecked_corrupt_file_is_named_when_it_is_reached(build, tmp_path):
    truncate(tmp_path / "photos" / "2.png")
    with pytest.raises(ConfigError, match=r"2\.png"):
        build()
    task = build(check_files=False)
    with pytest.raises(ConfigError, match=r"2\.png"):
        task.train_data[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mask_ratio": 1}, "mask_ratio"), ({"loss": {"mse": 0}}, "above 0"), ({"loss": {"sim": 1}}, "'ssim'")],
)
def test_settings_that_cannot_train_are_refused(build, options, message):
    with pytest.raises(ConfigError, match=message):
        build(**options)
