"""The masked autoencoder of He et al. (2022)."""

import torch
from torch import Tensor, nn

from trainer.recipes.models.transformer import GridPositions, Stack, ViT, patches_per_side


class MaskedViT(nn.Module):
    """A ViT that sees only the visible patches, and a light decoder that predicts all of them."""

    def __init__(
        self,
        image_size: int = 224,
        patch_size: int = 16,
        channels: int = 3,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        decoder_width: int = 512,
        decoder_depth: int = 8,
        decoder_heads: int = 16,
    ) -> None:
        super().__init__()
        side, values = patches_per_side(image_size, patch_size), channels * patch_size**2
        self.backbone = ViT(image_size, patch_size, channels, width, depth, heads)
        self.bridge = nn.Linear(width, decoder_width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(decoder_width))
        self.decoder_positions = GridPositions(side, decoder_width)
        self.decoder = Stack(decoder_width, decoder_depth, decoder_heads)
        self.head = nn.Linear(decoder_width, values)
        nn.init.normal_(self.head.weight, std=0.002)

    def forward(self, images: Tensor, visible: Tensor) -> Tensor:
        """(batch, patches, values), from the patches whose numbers are in `visible`, of (batch, kept)."""
        seen = self.bridge(self.backbone(images, visible))
        blank = self.mask_token.to(seen.dtype).expand(len(seen), *self.decoder_positions.table.shape)
        tokens = blank.scatter(1, visible[..., None].expand_as(seen), seen)
        patches: Tensor = self.head(self.decoder(self.decoder_positions(tokens)))
        return patches
