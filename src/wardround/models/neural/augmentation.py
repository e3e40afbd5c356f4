"""Random augmentation of image batches, sampled with torch's generator."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, pad

MIN_CROP_AREA = 0.08
BRIGHTNESS_JITTER, CONTRAST_JITTER = 0.15, 0.1


def crop_and_jitter(images: Tensor, max_degrees: float, black: Tensor) -> Tensor:
    """Apply an independent random resized crop, flip, rotation, brightness and contrast to each image.

    Args:
        images: (batch, 3, size, size), normalised.
        max_degrees: The largest rotation angle.
        black: The normalised value of a black pixel, broadcastable to `images`.

    Returns:
        (batch, 3, size, size).
    """

    def sample_uniform(low: float, high: float) -> Tensor:
        return torch.empty(len(images)).uniform_(low, high)

    area, aspect = sample_uniform(MIN_CROP_AREA, 1), sample_uniform(math.log(3 / 4), math.log(4 / 3)).exp()
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    left, top = (1 - width) * sample_uniform(-1, 1), (1 - height) * sample_uniform(-1, 1)
    width = torch.where(sample_uniform(0, 1) < 0.5, -width, width)
    angle = sample_uniform(-max_degrees, max_degrees).deg2rad()
    affine = [width * angle.cos(), -height * angle.sin(), left, width * angle.sin(), height * angle.cos(), top]
    grid = affine_grid(torch.stack(affine, dim=1).view(-1, 2, 3).to(images), list(images.shape), align_corners=False)
    intensity = grid_sample(images - black, grid, align_corners=False)
    brightness, contrast = (
        sample_uniform(1 - jitter, 1 + jitter).view(-1, 1, 1, 1).to(images)
        for jitter in (BRIGHTNESS_JITTER, CONTRAST_JITTER)
    )
    return brightness * torch.lerp(intensity.mean(dim=(1, 2, 3), keepdim=True), intensity, contrast) + black


def shift_and_flip(images: Tensor, margin: int) -> Tensor:
    """Crop each image at its own offset from a black border, and flip it horizontally with probability 0.5.

    Args:
        images: (batch, 3, size, size), with black at 0.
        margin: The border's width in pixels.

    Returns:
        (batch, 3, size, size), differentiable with respect to `images`.
    """
    count, channels, size, _ = images.shape
    offsets = torch.randint(2 * margin + 1, (2, count, 1), device=images.device)
    rows, columns = offsets + torch.arange(size, device=images.device)
    columns = torch.where(torch.rand(count, 1, device=images.device) < 0.5, columns.flip(1), columns)
    indices = rows[:, :, None] * (size + 2 * margin) + columns[:, None, :]
    padded = pad(images, [margin] * 4).flatten(2)
    return padded.gather(2, indices.view(count, 1, -1).expand(-1, channels, -1)).view(images.shape)


def roll_randomly(images: Tensor, max_shift: int) -> Tensor:
    """Roll a batch (batch, 3, size, size) by one random offset of up to `max_shift` pixels along each axis."""
    size = images.shape[-1]
    shifts = torch.randint(-max_shift, max_shift + 1, (2, 1), device=images.device)
    rows, columns = (torch.arange(size, device=images.device) - shifts) % size
    return images.index_select(2, rows).index_select(3, columns)
