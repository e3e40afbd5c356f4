"""The HTML page of `explain`. Unlike the report, it contains patient data."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from wardround.encoders.hub import get_public_name
from wardround.explanation.explainer import Explanation
from wardround.explanation.word_attribution import WORD_PATTERN
from wardround.models.model import Model
from wardround.report.page import render_template

POSITIVE_COLOR, NEGATIVE_COLOR = (255, 122, 0), (40, 140, 255)  # colorblind-safe, and visible on any tissue
MIN_RELATIVE_WEIGHT = 0.15  # a smaller fraction of the largest absolute weight is not highlighted
MAX_HIGHLIGHTED_WORDS = 8


def render_explanation_page(explanations: Sequence[Explanation], model: Model, *, has_patient_ids: bool) -> str:
    """Return the HTML page. `has_patient_ids` is whether similar cases exclude the record's own patient by id."""
    reports = model.study.reports
    return render_template(
        "explanation",
        explanations=explanations,
        model=model,
        caption_model=reports and get_public_name(reports.model),
        has_patient_ids=has_patient_ids,
        encode_data_uri=_encode_data_uri,
        overlay_heat_map=_overlay_heat_map,
        weight_tokens=_weight_tokens,
    )


def _encode_data_uri(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _overlay_heat_map(pixels: np.ndarray, heat_map: np.ndarray) -> np.ndarray:
    """Blend the map over the image in grayscale, so that the image's own colors cannot be mistaken for the map's."""
    heat_map = np.asarray(Image.fromarray(heat_map).resize(pixels.shape[:2], Image.Resampling.BILINEAR))
    magnitude = np.abs(heat_map) / max(np.abs(heat_map).max(), 1e-9)
    opacity = 0.8 * np.clip((magnitude - MIN_RELATIVE_WEIGHT) / (1 - MIN_RELATIVE_WEIGHT), 0, 1)[..., None]
    color = np.where(heat_map[..., None] > 0, POSITIVE_COLOR, NEGATIVE_COLOR)
    return np.rint(pixels.mean(axis=2, keepdims=True) * (1 - opacity) + color * opacity).astype(np.uint8)


def _weight_tokens(note: str, word_weights: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """Split `note` into words and separators, each with a relative weight in [-1, 1]."""
    scale = max(abs(word_weights[0][1]), 1e-9)
    relative = {
        word: round(weight / scale, 2)
        for word, weight in word_weights[:MAX_HIGHLIGHTED_WORDS]
        if abs(weight) >= MIN_RELATIVE_WEIGHT * scale
    }
    return [(token, relative.get(token.casefold(), 0)) for token in WORD_PATTERN.split(note) if token]
