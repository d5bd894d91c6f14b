"""EDSR (Lim et al., 2017): residual blocks without normalisation, then sub-pixel upsampling."""

import torch
from torch import Tensor, nn

from trainer.recipes.data.augment import resize


class EDSR(nn.Module):
    """Predicts what bicubic enlargement misses, so an untrained network already equals bicubic."""

    def __init__(
        self, scale: int, channels: int = 3, width: int = 64, depth: int = 16, residual_scale: float = 1.0
    ) -> None:
        super().__init__()
        self.head = _convolution(channels, width)
        blocks = (_ResidualBlock(width, residual_scale) for _ in range(depth))
        self.body = nn.Sequential(*blocks, _convolution(width, width))
        self.upsample = nn.Sequential()
        while scale > 2 and scale % 2 == 0:
            self.upsample.extend([_convolution(width, 4 * width), nn.PixelShuffle(2)])
            scale //= 2
        # The last stage goes straight to pixels, which spares the one convolution at full resolution.
        last = _convolution(width, channels * scale**2)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        self.upsample.extend([last, nn.PixelShuffle(scale)])

    def forward(self, images: Tensor) -> Tensor:
        features = self.head(images - 0.5)
        detail: Tensor = self.upsample(features + self.body(features))
        with torch.autocast(images.device.type, enabled=False):
            return resize(images.float(), *detail.shape[-2:]) + detail


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, residual_scale: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _convolution(width, width), nn.ReLU(inplace=True), _convolution(width, width)
        )
        self.residual_scale = residual_scale

    def forward(self, features: Tensor) -> Tensor:
        return features.add(self.layers(features), alpha=self.residual_scale)


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)
