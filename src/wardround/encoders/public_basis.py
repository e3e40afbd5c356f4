"""Whitened principal axes of the features of public records, and their stored form in a study."""

import base64
import hashlib

import numpy as np
import safetensors
import safetensors.numpy

from wardround.encoders.registry import build_encoder
from wardround.errors import ConfigurationError
from wardround.study import PublicBasis, Study

type BasisTensors = dict[str, np.ndarray]  # "mean" and "spread" (features,) float32, and "axes" (features, width) int8

MAX_AXIS_COUNT = 256
REFERENCE_AXIS_COUNT = 128  # whitening adds the mean variance of this many leading axes to each variance
MIN_RELATIVE_SPREAD = 0.05  # of the root mean square spread, so that a nearly constant feature does not dominate
MIN_RELATIVE_VARIANCE = 1e-8  # of the largest variance; an axis below it is rounding error
MAX_MAGNITUDE = 1e12  # of a mean, a spread and its reciprocal, so that no float32 features can overflow a projection


def fit_basis(features: np.ndarray) -> BasisTensors:
    """Standardize `features` (records, features), which must not all be equal, and return their whitened axes."""
    features = features.astype(np.float64)
    mean, spread = features.mean(axis=0), features.std(axis=0)
    spread = np.maximum(spread, MIN_RELATIVE_SPREAD * np.sqrt(np.mean(spread**2)))
    _, singular_values, directions = np.linalg.svd((features - mean) / spread, full_matrices=False)
    variances = singular_values[:MAX_AXIS_COUNT] ** 2
    variances = variances[variances > MIN_RELATIVE_VARIANCE * variances[0]]
    # Full whitening would give the weakest axes, which hold the least signal, as much of the budget as the strongest.
    axes = directions[: len(variances)].T / np.sqrt(variances + variances[:REFERENCE_AXIS_COUNT].mean())
    axes = np.ascontiguousarray(np.rint(axes * 127 / np.abs(axes).max()), np.int8)  # rows are normalized later
    return {"mean": mean.astype(np.float32), "spread": spread.astype(np.float32), "axes": axes}


def serialize_basis(tensors: BasisTensors, record_count: int, weights: str | None) -> PublicBasis:
    """Return the study's section for `tensors`, fitted to `record_count` records under the encoder `weights`."""
    content = safetensors.numpy.save(tensors)
    digest, text = hashlib.sha256(content).hexdigest(), base64.encodebytes(content).decode()
    return PublicBasis(records=record_count, weights=weights, sha256=digest, tensors=text)


def load_study_bases(study: Study) -> dict[str, BasisTensors]:
    """Return the validated basis of each input that has one. No check depends on a site's records.

    Raises:
        ConfigurationError: A basis is malformed, or belongs to another encoder.
    """
    return {name: _load_basis(study, name) for name in study.inputs if name in study.public_data}


def _load_basis(study: Study, name: str) -> BasisTensors:
    basis, encoder = study.public_data[name], build_encoder(study, name)
    remedy = "Write the study again with `wardround init --public-data`, or delete that section before anyone enrols."
    weights = getattr(study.inputs[name], "weights", None)
    if weights and basis.weights and weights != basis.weights:
        raise ConfigurationError(f"The study's [public_data.{name}] was computed with another encoder. {remedy}")
    try:
        tensors = safetensors.numpy.load(basis.decode_tensors())
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        tensors = {}
    if not _is_valid_basis(tensors, width := encoder.get_feature_width(encoder.private_pooling)):
        raise ConfigurationError(
            f"The study's [public_data.{name}] is not a finite basis for the encoder's {width} features. {remedy}"
        )
    return tensors


def _is_valid_basis(tensors: BasisTensors, feature_width: int) -> bool:
    layout = {name: (tensor.dtype, tensor.ndim, tensor.shape[:1]) for name, tensor in tensors.items()}
    vector, matrix = (np.float32, 1, (feature_width,)), (np.int8, 2, (feature_width,))
    return bool(
        layout == {"mean": vector, "spread": vector, "axes": matrix}
        and 0 < tensors["axes"].shape[1] <= MAX_AXIS_COUNT
        and (np.abs(tensors["mean"]) <= MAX_MAGNITUDE).all()
        and ((tensors["spread"] >= 1 / MAX_MAGNITUDE) & (tensors["spread"] <= MAX_MAGNITUDE)).all()
    )
