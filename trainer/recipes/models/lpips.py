"""LPIPS 0.1 (Zhang et al., 2018): the distance of two images in a pretrained network's features."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from trainer.recipes.models.weights import fill

Network = Literal["vgg", "alex"]

SMALLEST_IMAGE = {"vgg": 16, "alex": 31}
BACKBONE_URLS = {
    "vgg": "https://download.pytorch.org/models/vgg16-397923af.pth",
    "alex": "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
}
HEADS_URL = (
    "https://raw.githubusercontent.com/richzhang/PerceptualSimilarity/master/lpips/weights/v0.1/{}.pth"
)


class LPIPS(nn.Module):
    """`backbone` is a file of torchvision's VGG-16 or AlexNet weights, and `heads` one of the LPIPS authors'.

    Each defaults to its publisher's download. Nothing here is trained.
    """

    shift: Tensor
    scale: Tensor

    def __init__(
        self, network: Network = "vgg", backbone: Path | None = None, heads: Path | None = None
    ) -> None:
        super().__init__()
        self.features, self.taps = _vgg() if network == "vgg" else _alex()
        widths = (self.features[tap - 1].get_parameter("bias").numel() for tap in self.taps)
        self.heads = nn.ParameterList(torch.empty(1, width, 1, 1) for width in widths)
        self.register_buffer("shift", torch.tensor([-0.030, -0.088, -0.188])[:, None, None])
        self.register_buffer("scale", torch.tensor([0.458, 0.448, 0.450])[:, None, None])
        self.requires_grad_(False)
        fill(
            {f"features.{name}": weight for name, weight in self.features.named_parameters()},
            backbone or BACKBONE_URLS[network],
            "args.lpips_backbone",
        )
        fill(
            {f"lin{number}.model.1.weight": weight for number, weight in enumerate(self.heads)},
            heads or _installed_heads(network) or HEADS_URL.format(network),
            "args.lpips_heads",
        )

    def forward(self, prediction: Tensor, truth: Tensor) -> Tensor:
        """One distance per pair of images in [0, 1]."""
        layers = zip(self.heads, self._unit_features(prediction), self._unit_features(truth), strict=True)
        return torch.stack([(head * (a - b).square()).sum(1).mean((1, 2)) for head, a, b in layers]).sum(0)

    def _unit_features(self, images: Tensor) -> list[Tensor]:
        features, tapped = (2 * images - 1 - self.shift) / self.scale, []
        for number, layer in enumerate(self.features):
            features = layer(features)
            if number in self.taps:
                # Unlike the root of a sum of squares, `norm` has a finite gradient where all features are 0.
                tapped.append(features.float() / (features.float().norm(dim=1, keepdim=True) + 1e-10))
        return tapped


def _vgg() -> tuple[nn.Sequential, list[int]]:
    layers, inputs = nn.Sequential(), 3
    taps: list[int] = []
    for outputs, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        if len(layers):
            layers.append(nn.MaxPool2d(2))
        for _ in range(repeats):
            layers.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()])
            inputs = outputs
        taps.append(len(layers) - 1)
    return layers, taps


def _alex() -> tuple[nn.Sequential, list[int]]:
    layers, inputs = nn.Sequential(), 3
    taps: list[int] = []
    for outputs, kernel in ((64, 11), (192, 5), (384, 3), (256, 3), (256, 3)):
        if len(taps) in (1, 2):
            layers.append(nn.MaxPool2d(3, stride=2))
        stride, padding = (1, kernel // 2) if taps else (4, 2)
        layers.extend([nn.Conv2d(inputs, outputs, kernel, stride, padding), nn.ReLU()])
        inputs = outputs
        taps.append(len(layers) - 1)
    return layers, taps


def _installed_heads(network: Network) -> Path | None:
    # Found without importing the package, which would need torchvision.
    package = find_spec("lpips")
    path = Path(package.origin).parent / f"weights/v0.1/{network}.pth" if package and package.origin else None
    return path if path and path.exists() else None
