"""Write the public basis in which `closed-form` adds its noise: the image encoder's principal axes on drawn images.

    python tools/public_basis.py

The images are random shapes and textures. No patient's data goes into the basis, so it costs no privacy budget.
"""

import numpy as np
from safetensors.numpy import save_file

from wardround.encoders.pooling_config import IMAGE_POOLING
from wardround.encoders.pretrained import build_standalone_encoder
from wardround.methods.closed_form.projection import MAX_PROJECTION_WIDTH
from wardround.study import ImageSpec

IMAGE_COUNT, SIZE = 1024, 224
# Grey, and the colours of skin, blood, stains and the fundus.
TINTS = np.array(
    [[50, 50, 50], [85, 62, 58], [45, 28, 20], [90, 78, 75], [45, 25, 60], [75, 35, 15], [80, 45, 65], [60, 15, 15]]
)
Y, X = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]


def draw_texture(rng: np.random.Generator, min_slope: float, max_slope: float) -> np.ndarray:
    """(SIZE, SIZE) noise of unit variance whose spectrum falls as a power of the frequency."""
    frequency = np.hypot(np.fft.fftfreq(SIZE)[:, None] * rng.uniform(0.6, 1.6), np.fft.rfftfreq(SIZE))
    frequency[0, 0] = np.inf
    field = np.fft.irfft2(np.fft.rfft2(rng.normal(size=X.shape)) / frequency ** rng.uniform(min_slope, max_slope))
    return field / field.std()


def draw_fill(rng: np.random.Generator, is_gray: bool) -> np.ndarray:
    """(SIZE, SIZE, 3): one colour, textured."""
    grain = draw_texture(rng, 0.8, 2.2)[..., None] * rng.uniform(0, 0.12)
    if is_gray:
        return (rng.random() + grain).repeat(3, axis=2)
    return rng.choice(TINTS) / 100 * rng.uniform(0.6, 1.2) + rng.normal(0, 0.07, 3) + grain * rng.normal(1, 0.3, 3)


def draw_shape(rng: np.random.Generator, layer: int, mirrored: bool) -> np.ndarray:
    """(SIZE, SIZE) opacity: veins, or a ragged ellipse that is plain, striped or speckled. Later layers are smaller."""
    left, top = rng.normal(0, 0.4 if layer or mirrored else 0.15, 2)
    position = ((abs(X) - abs(left) if mirrored else X - left) + 1j * (Y - top)) * np.exp(1j * rng.uniform(0, np.pi))
    radius, stretch = rng.uniform(0.25, 0.9) / (1 + 0.4 * layer), rng.lognormal(0, 0.3)
    depth = 1 - np.hypot(position.real * stretch, position.imag / stretch) / radius
    depth += rng.uniform(0, 0.3) * draw_texture(rng, 1.3, 2.5)
    opacity = (1 + np.tanh(depth * np.exp(rng.uniform(0.7, 4)))) / 2
    match rng.choice(["veins", "striped", "speckled", "plain"], p=[0.15, 0.15, 0.15, 0.55]):
        case "veins":
            opacity = np.exp(-((draw_texture(rng, 2, 3.2) / rng.uniform(0.02, 0.1)) ** 2))
        case "striped":
            opacity *= (1 + np.sin(rng.uniform(12, 45) * (position.imag + rng.normal() * position.real**2))) / 2
        case "speckled":
            opacity *= draw_texture(rng, 0.5, 1.3) > rng.uniform(0.3, 2)
    return opacity * rng.uniform(0.4, 1)


def draw_image(rng: np.random.Generator) -> np.ndarray:
    is_gray, mirrored, round_field = rng.random(3) < (0.4, 0.3, 0.2)
    image = draw_fill(rng, is_gray)
    for layer in range(rng.integers(1, 9)):
        image += draw_shape(rng, layer, mirrored)[..., None] * (draw_fill(rng, is_gray) - image)
    if round_field:
        image[np.hypot(X, Y) > rng.uniform(0.9, 1.3)] = 0
    return (image.clip(0, 1) * 255).astype(np.uint8)


def main() -> None:
    spec, rng = ImageSpec(size=SIZE), np.random.default_rng(0)
    images = np.stack([draw_image(rng) for _ in range(IMAGE_COUNT)])
    features = build_standalone_encoder(spec).encode(images, IMAGE_POOLING)
    mean, std = features.mean(axis=0), features.std(axis=0)
    axes = np.linalg.svd((features - mean) / std, full_matrices=False)[2][:MAX_PROJECTION_WIDTH].T
    axes = np.ascontiguousarray(np.rint(axes * 127 / abs(axes).max()), np.int8)  # rows are rescaled anyway
    path = build_standalone_encoder(spec).get_basis_path()
    path.parent.mkdir(exist_ok=True)
    save_file({"mean": mean, "spread": std, "axes": axes}, path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
