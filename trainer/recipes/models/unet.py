"""U-Net (Ronneberger et al., 2015) for images of any size."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class UNet(nn.Module):
    """Halves the image `depth` times, and doubles `width` each time.

    Group normalisation makes a sample's output independent of its micro-batch.
    """

    def __init__(self, classes: int, channels: int = 3, width: int = 32, depth: int = 4) -> None:
        super().__init__()
        steps = list(pairwise(width * 2**level for level in range(depth + 1)))
        self.stem = _block(channels, width)
        self.down = nn.ModuleList(_block(narrow, wide) for narrow, wide in steps)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, stride=2) for narrow, wide in steps[::-1])
        self.merge = nn.ModuleList(_block(wide, narrow) for narrow, wide in steps[::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        multiple = 2 ** len(self.down)
        features = self.stem(F.pad(images, (0, -width % multiple, 0, -height % multiple)))
        skips = []
        for block in self.down:
            skips.append(features)
            features = block(F.max_pool2d(features, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            features = merge(torch.cat([skips.pop(), up(features)], 1))
        logits: Tensor = self.head(features)
        return logits[..., :height, :width]


def _block(inputs: int, outputs: int) -> nn.Sequential:
    groups = math.gcd(outputs, 4)
    block = nn.Sequential()
    for source in (inputs, outputs):
        convolution = nn.Conv2d(source, outputs, 3, padding=1, bias=False)
        block.extend([convolution, nn.GroupNorm(groups, outputs), nn.ReLU(inplace=True)])
    return block
