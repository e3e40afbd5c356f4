"""The public coordinates in which noise is added. They depend on the study only, never on a site's records."""

import numpy as np
import scipy
from safetensors.numpy import load_file

from wardround.encoders.public_basis import BasisTensors
from wardround.encoders.registry import build_encoders
from wardround.models.centred import Projection
from wardround.seeds import generate_shared_signs
from wardround.study import Study

MAX_PROJECTION_WIDTH = 512
_SEED_LABEL = "private frame"  # stored


def build_public_projection(study: Study, input_name: str, max_width: int) -> Projection:
    """Build an input's projection from its encoder's public basis or, without one, from the study's seed.

    Args:
        study: The study.
        input_name: The name of one of its inputs.
        max_width: The maximum number of coordinates.

    Returns:
        A projection with a zero `centre`. Any number of its leading coordinates form a valid projection too.
    """
    encoder, width = build_encoders(study)[input_name], min(max_width, MAX_PROJECTION_WIDTH)
    if (path := encoder.get_basis_path()) and path.is_file():
        return build_basis_projection(Projection, load_file(path), width)

    # Random signs followed by a cosine transform give orthonormal axes, each of which mixes all features.
    feature_width = encoder.get_feature_width(encoder.private_pooling)
    width = min(width, feature_width)
    signs = generate_shared_signs((feature_width, 1), study.seed, _SEED_LABEL, input_name)
    matrix = signs * scipy.fft.dct(np.eye(feature_width, width), axis=0, norm="ortho")
    return Projection(matrix.astype(np.float32), np.zeros(width), np.zeros(width))


def build_basis_projection(projection_class: type[Projection], basis: BasisTensors, max_width: int) -> Projection:
    """Return the projection of standardized features onto the leading `max_width` axes of `basis`."""
    matrix = basis["axes"][:, :max_width] / basis["spread"][:, None]
    return projection_class(matrix, basis["mean"] @ matrix.astype(np.float64), np.zeros(matrix.shape[1]))
