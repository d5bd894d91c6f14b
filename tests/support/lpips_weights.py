"""Seeded stand-ins for the weight files of LPIPS, with their real names and shapes."""

import numpy as np
import torch

# The index in torchvision's `features`, and the output channels and kernel size, of each convolution.
CONVOLUTIONS = {
    "alex": {0: (64, 11), 3: (192, 5), 6: (384, 3), 8: (256, 3), 10: (256, 3)},
    "vgg": {0: (64, 3), 2: (64, 3), 5: (128, 3), 7: (128, 3)}
    | dict.fromkeys((10, 12, 14), (256, 3))
    | dict.fromkeys((17, 19, 21, 24, 26, 28), (512, 3)),
}
HEADS = {"alex": (64, 192, 384, 256, 256), "vgg": (64, 128, 256, 512, 512)}


def write_lpips_weights(folder, network):
    """The paths of the backbone's file and of the heads'."""
    chance = np.random.RandomState(0)

    def uniform(low, high, *shape):
        return torch.from_numpy(chance.uniform(low, high, shape)).float()

    backbone, inputs = {}, 3
    for index, (outputs, kernel) in CONVOLUTIONS[network].items():
        bound = (6 / (inputs * kernel**2)) ** 0.5
        backbone[f"features.{index}.weight"] = uniform(-bound, bound, outputs, inputs, kernel, kernel)
        backbone[f"features.{index}.bias"] = uniform(-0.1, 0.1, outputs)
        inputs = outputs
    heads = {
        f"lin{n}.model.1.weight": uniform(0, 1, 1, width, 1, 1) for n, width in enumerate(HEADS[network])
    }
    paths = folder / f"{network}-backbone.pth", folder / f"{network}-heads.pth"
    for weights, path in zip((backbone, heads), paths, strict=True):
        torch.save(weights, path)
    return paths
