"""Procedural images that resemble chest X-rays, each with a planted finding. They are not medical images.

Shapes are soft masks over x (rightwards) and y (downwards), both from -1 to 1 across the image.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from wardround.synthetic.notes import resolve_class_names


@dataclass(frozen=True)
class Scanner:
    """The acquisition parameters shared by one site's images."""

    gamma: float = 1.0
    contrast: float = 1.0
    noise: float = 0.015
    zoom: float = 1.0


@dataclass(frozen=True)
class Anatomy:
    """The parameters shared by one patient's images. `side` (-1 or 1) locates a one-sided finding.

    `severity` runs from 0 to 1; near 0 a finding is lost in normal variation, so no classifier is perfect.
    """

    width: float
    height: float
    heart: float
    soft_tissue: float
    rib_spacing: float
    side: int
    severity: float

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        return cls(
            width=rng.uniform(0.92, 1.08),
            height=rng.uniform(0.93, 1.07),
            heart=rng.uniform(0.88, 1.12),
            soft_tissue=rng.uniform(0.50, 0.60),
            rib_spacing=rng.uniform(0.16, 0.19),
            side=int(rng.choice((-1, 1))),
            severity=rng.beta(2.0, 1.3),
        )


class XRay(NamedTuple):
    """`image` is (size, size) uint8. `finding` is the (size, size) boolean mask of the finding, empty for Normal."""

    image: np.ndarray
    finding: np.ndarray


def draw_xray(
    label: str,
    rng: np.random.Generator,
    size: int = 224,
    *,
    anatomy: Anatomy | None = None,
    scanner: Scanner | None = None,
) -> XRay:
    """Draw one image, with a random pose and noise.

    Args:
        label: One of `CLASSES`.
        rng: The source of randomness.
        size: The width and height.
        anatomy: The patient; by default a random one.
        scanner: The site's acquisition parameters; by default `Scanner()`.
    """
    (label,) = resolve_class_names([label])
    anatomy, scanner = anatomy or Anatomy.draw(rng), scanner or Scanner()
    x, y = _create_grid(size, anatomy, scanner, rng)
    lungs = _draw_lungs(x, y)
    heart = _draw_heart(x, y, anatomy.heart + (0.75 * anatomy.severity if label == "Cardiomegaly" else 0))
    air = lungs * (1 - heart)
    hila = _draw_ellipse(np.abs(x), y, (0.2, -0.08), (0.2, 0.32), 0.5)
    vessels = (0.04 + 0.12 * hila) * np.exp(-8 * _draw_texture(size, 22, rng) ** 2) + 0.08 * hila
    ribs = _draw_ribs(x, y, anatomy.rib_spacing)
    gamma = scanner.gamma * rng.uniform(0.92, 1.08)  # exposure varies from image to image
    noise = scanner.noise * rng.standard_normal((size, size), dtype=np.float32)
    opacity = air * _draw_opacity(label, x, y, anatomy, rng)
    finding = opacity + lungs * (heart - _draw_heart(x, y, anatomy.heart))

    tissue = _draw_torso(x, y, anatomy.soft_tissue) + 0.14 * heart
    aerated = air - opacity
    density = tissue + aerated * (0.14 + vessels - tissue) + 0.1 * opacity + ribs * (0.03 + 0.07 * aerated)
    intensity = 0.5 + scanner.contrast * (density.clip(0, 1) ** gamma - 0.5) + noise
    return XRay(np.rint(255 * intensity.clip(0, 1)).astype(np.uint8), finding > finding.max() / 3)


def _create_grid(
    size: int, anatomy: Anatomy, scanner: Scanner, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    axis = np.linspace(-1, 1, size, dtype=np.float32) / scanner.zoom
    horizontal, vertical = axis[None, :] + rng.normal(0, 0.025), axis[:, None] + rng.normal(0, 0.025)
    tilt = rng.normal(0, 0.025)
    return (horizontal + tilt * vertical) / anatomy.width, (vertical - tilt * horizontal) / anatomy.height


def _smooth_step(depth: np.ndarray, softness: float) -> np.ndarray:
    """Return a sigmoid of `depth / softness`, from 0 to 1."""
    return 0.5 + 0.5 * np.tanh(depth / softness)


def _draw_ellipse(
    x: np.ndarray, y: np.ndarray, center: tuple[float, float], radii: tuple[float, float], softness: float
) -> np.ndarray:
    return _smooth_step(1 - np.hypot((x - center[0]) / radii[0], (y - center[1]) / radii[1]), softness)


def _draw_texture(size: int, cell_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (size, size) noise of about unit variance, interpolated from a grid `cell_count` wide."""
    coarse = Image.fromarray(rng.standard_normal((cell_count, cell_count), dtype=np.float32))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))


def _draw_torso(x: np.ndarray, y: np.ndarray, soft_tissue: float) -> np.ndarray:
    lateral = np.abs(x)
    trunk = _smooth_step(0.88 - 0.05 * y - lateral, 0.06) * _smooth_step(y + 0.98 - 0.3 * lateral, 0.06)
    body = np.maximum(trunk, _smooth_step(0.2 - lateral, 0.05))
    spine = _smooth_step(0.07 - lateral, 0.03) * (0.13 + 0.025 * np.cos(48 * y))
    return 0.04 + body * (soft_tissue - 0.14 * x**2 + 0.14 * _smooth_step(y - 0.5, 0.3) + spine)


def _draw_lungs(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    lateral = np.abs(x)
    diaphragm = 0.5 + 0.03 * np.sign(x) + 1.5 * (lateral - 0.36) ** 2
    cage = _draw_ellipse(lateral, y, (0.26, 0.4), (0.48, 1.17), 0.04)
    return cage * _smooth_step(lateral - 0.11, 0.04) * _smooth_step(diaphragm - y, 0.025)


def _draw_heart(x: np.ndarray, y: np.ndarray, scale: float) -> np.ndarray:
    return _draw_ellipse(x - 0.2 * (y - 0.3), y, (0.07, 0.33), (0.27 * scale, 0.2 + 0.13 * scale), 0.07)


def _draw_ribs(x: np.ndarray, y: np.ndarray, spacing: float) -> np.ndarray:
    lateral = np.abs(x)
    ribs = _smooth_step(np.cos((y - 1.1 * (lateral - 0.25) ** 2) * (2 * np.pi / spacing)) - 0.3, 0.4)
    clavicles = _smooth_step(0.025 - np.abs(y + 0.52 + 0.25 * lateral), 0.015) * _smooth_step(lateral - 0.1, 0.03)
    return (ribs + clavicles) * _draw_ellipse(x, y, (0, 0.1), (0.8, 0.95), 0.08)


def _draw_opacity(label: str, x: np.ndarray, y: np.ndarray, anatomy: Anatomy, rng: np.random.Generator) -> np.ndarray:
    """Return the fraction of the lung's air that the finding replaces, from 0 to 1."""
    severity, outward = anatomy.severity, anatomy.side * x
    if label == "Pneumonia":  # one dense patch
        center, radius = (rng.uniform(0.36, 0.46), rng.uniform(-0.3, 0.1)), 0.09 + 0.15 * severity
        perturbed_y = y + 0.03 * _draw_texture(len(x), 14, rng)
        return (0.2 + 0.8 * severity) * _draw_ellipse(outward, perturbed_y, center, (radius, 1.1 * radius), 0.3)
    if label == "COVID-19":  # mottled haze at the edges of both lungs
        periphery = _smooth_step(np.abs(x) - 0.44 + 0.16 * severity, 0.1) * _smooth_step(y + 0.25 + 0.3 * severity, 0.2)
        return (0.05 + 0.7 * severity) * periphery * (0.2 + 0.8 * _smooth_step(_draw_texture(len(x), 26, rng), 0.7))
    if label == "Pleural Effusion":  # fluid that climbs the chest wall
        return _smooth_step(y - (0.62 - 0.6 * severity - 0.7 * (outward - 0.25) ** 2), 0.05) * (outward > 0)
    return np.zeros_like(x)
