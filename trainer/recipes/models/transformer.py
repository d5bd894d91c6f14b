"""What the masked autoencoder and the image-text model share: patches, positions, layers and the ViT."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import ConfigError


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """(batch, channels, height, width) to (batch, patches, values), row by row."""
    batch, channels, height, width = images.shape
    grid = images.reshape(batch, channels, height // patch_size, patch_size, width // patch_size, patch_size)
    return grid.permute(0, 2, 4, 3, 5, 1).reshape(batch, -1, patch_size**2 * channels)


def unpatchify(patches: Tensor, patch_size: int) -> Tensor:
    """Undoes `patchify` for square images."""
    side = math.isqrt(patches.shape[1])
    grid = patches.reshape(len(patches), side, side, patch_size, patch_size, -1)
    return grid.permute(0, 5, 1, 3, 2, 4).reshape(len(patches), -1, side * patch_size, side * patch_size)


def patches_per_side(image_size: int, patch_size: int) -> int:
    if image_size % patch_size:
        raise ConfigError(f"image_size ({image_size}) must be a multiple of patch_size ({patch_size})")
    return image_size // patch_size


class GridPositions(nn.Module):
    """Adds fixed waves of each patch's row and column to its token."""

    table: Tensor

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        # From half a turn per patch down to half a turn per image, so that no wave is wasted.
        rates = math.pi * float(side) ** -torch.linspace(0, 1, math.ceil(width / 4))
        angles = torch.cartesian_prod(torch.arange(side), torch.arange(side))[:, :, None] * rates
        table = torch.cat([angles.sin(), angles.cos()], 1).flatten(1)[:, :width]
        self.register_buffer("table", table, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.table


class Stack(nn.Module):
    """Pre-norm transformer layers and a final norm. With `cross`, they also attend to a memory."""

    def __init__(self, width: int, depth: int, heads: int, dropout: float = 0.0, cross: bool = False) -> None:
        super().__init__()
        if width % heads:
            raise ConfigError(f"A transformer's width ({width}) must be a multiple of its heads ({heads})")
        layer = nn.TransformerDecoderLayer if cross else nn.TransformerEncoderLayer
        # Built one by one, because nn.TransformerEncoder starts every layer from the same weights.
        self.layers = nn.ModuleList(
            layer(width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, **context: Any) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens, **context)
        normed: Tensor = self.norm(tokens)
        return normed


class ViT(nn.Module):
    """A vision transformer without a class token, for images in [0, 1]."""

    def __init__(
        self,
        image_size: int,
        patch_size: int,
        channels: int,
        width: int,
        depth: int,
        heads: int,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.patch_size = patch_size
        # Without the norm, patch embeddings grow in training until they drown the fixed positions.
        self.embed = nn.Sequential(nn.Linear(channels * patch_size**2, width), nn.LayerNorm(width))
        self.positions = GridPositions(patches_per_side(image_size, patch_size), width)
        self.encoder = Stack(width, depth, heads, dropout)

    def forward(self, images: Tensor, visible: Tensor | None = None) -> Tensor:
        """One feature vector for each patch whose number is in `visible`, or for every patch."""
        tokens = self.positions(self.embed((patchify(images, self.patch_size) - 0.5) / 0.25))
        if visible is not None:
            tokens = tokens.take_along_dim(visible[..., None], 1)
        features: Tensor = self.encoder(tokens)
        return features
