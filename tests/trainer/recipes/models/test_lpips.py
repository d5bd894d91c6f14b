import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch

from tests.support.lpips_weights import write_lpips_weights
from trainer.errors import ConfigError
from trainer.recipes.models import lpips
from trainer.recipes.models.lpips import LPIPS

IMAGES = torch.from_numpy(np.random.RandomState(1).rand(2, 2, 3, 35, 41)).float()
# What lpips 0.1.4 gives for these images and weights. It is not installed, because it needs torchvision.
DISTANCES = {"alex": [0.9607115, 0.9771228], "vgg": [0.6936638, 0.6822997]}


@pytest.fixture(scope="module")
def alex_files(tmp_path_factory):
    return write_lpips_weights(tmp_path_factory.mktemp("weights"), "alex")


@pytest.mark.parametrize("network", DISTANCES)
def test_distances_equal_the_lpips_packages(tmp_path, network):
    distances = LPIPS(network, *write_lpips_weights(tmp_path, network))(*IMAGES)
    assert distances.tolist() == pytest.approx(DISTANCES[network], abs=1e-5)


def test_weights_are_downloaded_unless_a_file_is_named(alex_files, tmp_path, monkeypatch):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=alex_files[0].parent)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(lpips, "find_spec", lambda name: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            lpips, "BACKBONE_URLS", {name: f"{site}/{name}-backbone.pth" for name in DISTANCES}
        )
        monkeypatch.setattr(lpips, "HEADS_URL", site + "/{}-heads.pth")
        try:
            assert LPIPS("alex")(*IMAGES).tolist() == pytest.approx(DISTANCES["alex"], abs=1e-5)
            with pytest.raises(ConfigError, match=r"404.*args\.lpips_backbone"):
                LPIPS("vgg")
        finally:
            server.shutdown()


def test_another_networks_weights_are_refused(alex_files):
    with pytest.raises(ConfigError, match=r"alex-backbone\.pth is for another network"):
        LPIPS("vgg", *alex_files)


def test_dead_features_have_a_finite_gradient(alex_files):
    distance = LPIPS("alex", *alex_files)
    distance.features[-2].bias.fill_(-1e6)
    prediction = IMAGES[0].clone().requires_grad_()
    distance(prediction, IMAGES[1]).sum().backward()
    assert prediction.grad.isfinite().all()
    assert prediction.grad.any()
