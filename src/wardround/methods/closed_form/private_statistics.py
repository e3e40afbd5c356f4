"""The two vectors that a site releases at the `private` level. One patient changes each by at most 1 in L2 norm.

Each is a weighted sum of per-record vectors with a norm of at most 1, and a patient's weights add up to 1, so the
triangle inequality gives the bound.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from wardround.data.records import compute_patient_weights
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.inputs import StudyInputs, contains_pattern
from wardround.methods.closed_form.groups import compute_bounded_membership
from wardround.models.centred import Projection, Projections, PublicDataProjection, l2_normalize, project_inputs
from wardround.models.classifier import Tensors
from wardround.serialization import add_prefix, strip_prefix

ENROLLMENT_BUDGET_FRACTION = 0.1  # the round spends the rest

# The squared norms of the segments of a record's vector, at enrollment and in the round. Each line adds up to 1.
DIRECTION_FRACTION, PATIENT_COUNT_FRACTION = 0.95, 0.05
GRAM_FRACTION, CLASS_SUMS_FRACTION, COUNTS_FRACTION = 0.39, 0.58, 0.03

MIN_PROJECTION_WIDTH = 64
WIDTH_SCALE = 6.0  # the projection width is about this factor times √(patients · μ)

# Public data has already centred and whitened an input, so more of the budget goes to the class sums.
PUBLIC_DATA_ENROLLMENT_FRACTION = 0.02
PUBLIC_DATA_SEGMENT_FRACTIONS = 0.15, 0.825, 0.025
MIN_PUBLIC_DATA_WIDTH = 96  # otherwise half the width of other inputs, since each coordinate holds more signal
MAX_PUBLIC_DATA_OFFSET = 0.5  # a longer mean direction shows that the sites' records differ from the public ones


@dataclass(frozen=True, eq=False)
class NoisyStatistics:
    """One input's totals over rows z with weights w, by group of `compute_bounded_membership`.

    Attributes:
        gram: (width, width) Σ w z zᵀ.
        sums: (groups, width) Σ w z.
        counts: (groups,) Σ w.
        gram_noise: The noise standard deviation off the diagonal of `gram`. On the diagonal it is √2 times larger.
        sums_noise: The noise standard deviation of each entry of `sums`.
        counts_noise: The noise standard deviation of each entry of `counts`.
    """

    gram: np.ndarray
    sums: np.ndarray
    counts: np.ndarray
    gram_noise: float
    sums_noise: float
    counts_noise: float

    def __sub__(self, exact: "NoisyStatistics") -> "NoisyStatistics":
        """Remove `exact`, the noise-free statistics of some of the records. All of the noise remains."""
        arrays = self.gram - exact.gram, self.sums - exact.sums, self.counts - exact.counts
        return NoisyStatistics(*arrays, self.gram_noise, self.sums_noise, self.counts_noise)


def serialize_statistics(statistics: Mapping[str, NoisyStatistics]) -> Tensors:
    """Return the tensors of each input's statistics, for `CentredClassifier.totals`."""
    tensors: Tensors = {}
    for name, totals in statistics.items():
        noise = np.array([totals.gram_noise, totals.sums_noise, totals.counts_noise])
        tensors |= add_prefix(name, {"gram": totals.gram, "sums": totals.sums, "counts": totals.counts, "noise": noise})
    return tensors


def deserialize_statistics(tensors: Tensors, input_name: str) -> NoisyStatistics:
    """Return one input's statistics from the result of `serialize_statistics`."""
    tensors = strip_prefix(input_name, tensors)
    return NoisyStatistics(tensors["gram"], tensors["sums"], tensors["counts"], *tensors["noise"].tolist())


def compute_amplitudes(inputs: StudyInputs) -> dict[str, np.ndarray]:
    """Split a record's budget among the inputs that it has, in proportion to their encoders' `budget_weight`.

    Returns:
        For each input, (patterns,) its amplitude in a record. The squares of a pattern add up to at most 1.
    """
    patterns = np.arange(inputs.pattern_count)
    weights = {
        name: encoder.budget_weight * contains_pattern(patterns, inputs.bits[name])
        for name, encoder in inputs.encoders.items()
    }
    total = np.sum(list(weights.values()), axis=0)
    return {name: np.sqrt(weight / np.where(total > 0, total, 1)) for name, weight in weights.items()}


def compute_record_weights(dataset: EncodedDataset) -> dict[str, np.ndarray]:
    """Return, for each input, (records,) its amplitude divided by the number of the patient's records."""
    weights, patterns = compute_patient_weights(dataset.patients), dataset.get_presence_patterns()
    return {name: amplitude[patterns] * weights for name, amplitude in compute_amplitudes(dataset.inputs).items()}


def compute_enrollment_vector(dataset: EncodedDataset, projections: Projections) -> np.ndarray:
    """Return the concatenated sums of each input's directions, followed by the first input's weighted count."""
    weights = compute_record_weights(dataset)
    sums = np.zeros(sum(get_projection_widths(projections).values()))
    for index, chunk in dataset.iter_chunks():
        directions = {name: projections[name].compute_directions(chunk.get_features(name)) for name in projections}
        sums += np.hstack([weights[name][index] @ rows for name, rows in directions.items()])
    return np.append(DIRECTION_FRACTION**0.5 * sums, PATIENT_COUNT_FRACTION**0.5 * next(iter(weights.values())).sum())


def center_projections(enrollment_total: np.ndarray, mu: float, projections: Projections) -> Projections:
    """Centre and truncate the public `projections`, from the summed enrollment vectors and the exchange's budget μ."""
    *sums, [count] = np.split(enrollment_total, np.cumsum([projection.width for projection in projections.values()]))
    # Each coordinate adds noise as well as signal, so more patients or a larger budget allow more coordinates.
    count = max(count, 0) / PATIENT_COUNT_FRACTION**0.5
    base_width = max(MIN_PROJECTION_WIDTH, 16 * round(WIDTH_SCALE * math.sqrt(count * mu) / 16))
    centred: dict[str, Projection] = {}
    for (name, width), total in zip(get_projection_widths(projections, base_width).items(), sums, strict=True):
        public, centre = projections[name], l2_normalize(total[:width])
        is_near_origin = np.linalg.norm(total[:width]) <= MAX_PUBLIC_DATA_OFFSET * DIRECTION_FRACTION**0.5 * count
        if isinstance(public, PublicDataProjection) and is_near_origin and not centred:  # `count` is the first input's
            centre = np.zeros(width)
        matrix = public.projection[:, :width].copy()
        centred[name] = replace(public, projection=matrix, origin=public.origin[:width], centre=centre)
    return centred


def compute_round_vector(
    dataset: EncodedDataset, projections: Projections, public_inputs: Collection[str] = ()
) -> np.ndarray:
    """Return, concatenated for each input: the upper triangle of the Gram matrix, the class sums and the counts.

    The inputs in `public_inputs` use `PUBLIC_DATA_SEGMENT_FRACTIONS`. `unpack_round_vector` needs the same names.
    """
    weights, groups = compute_record_weights(dataset), compute_bounded_membership(dataset)
    vector = np.zeros(sum(get_segment_sizes(get_projection_widths(projections), groups.shape[1])))
    for index, chunk in dataset.iter_chunks():
        segments = []
        for name, rows in project_inputs(projections, chunk).items():
            members = groups[index].T * weights[name][index]
            triangle, scale = _get_upper_triangle(rows.shape[1])
            gram = (rows.T * weights[name][index]) @ rows
            gram_fraction, sums_fraction, counts_fraction = get_segment_fractions(name in public_inputs)
            segments += [
                gram_fraction**0.5 * scale * gram[triangle],
                sums_fraction**0.5 * (members @ rows).ravel(),
                counts_fraction**0.5 * members.sum(axis=1),
            ]
        vector += np.concatenate(segments)
    return vector


def get_segment_fractions(has_public_data: bool) -> tuple[float, float, float]:
    """Return the squared norms of an input's Gram matrix, class sums and counts in a record's vector."""
    return PUBLIC_DATA_SEGMENT_FRACTIONS if has_public_data else (GRAM_FRACTION, CLASS_SUMS_FRACTION, COUNTS_FRACTION)


def get_segment_sizes(widths: Mapping[str, int], group_count: int) -> list[int]:
    """Return the length of each segment of the round vector, for the projection width of each input."""
    return [size for width in widths.values() for size in (width * (width + 1) // 2, group_count * width, group_count)]


def get_projection_widths(projections: Projections, base_width: float = math.inf) -> dict[str, int]:
    """Return the width of each input, limited by the `base_width` that `center_projections` chooses."""
    public_width = max(MIN_PUBLIC_DATA_WIDTH, base_width / 2)
    return {
        name: int(min(projection.width, public_width if isinstance(projection, PublicDataProjection) else base_width))
        for name, projection in projections.items()
    }


def unpack_round_vector(
    vector: np.ndarray, noise: float, widths: Mapping[str, int], group_count: int, public_inputs: Collection[str] = ()
) -> dict[str, NoisyStatistics]:
    """Invert `compute_round_vector`, for a total whose entries have noise of standard deviation `noise`."""
    segments = iter(np.split(vector, np.cumsum(get_segment_sizes(widths, group_count))[:-1]))
    statistics = {}
    for name, width in widths.items():
        triangle, scale = _get_upper_triangle(width)
        gram_fraction, sums_fraction, counts_fraction = get_segment_fractions(name in public_inputs)
        noise_levels = noise / np.sqrt([2 * gram_fraction, sums_fraction, counts_fraction])
        gram = np.empty((width, width))
        gram[triangle] = gram[triangle[::-1]] = next(segments) / scale / gram_fraction**0.5
        sums = next(segments).reshape(group_count, width) / sums_fraction**0.5
        statistics[name] = NoisyStatistics(gram, sums, next(segments) / counts_fraction**0.5, *noise_levels)
    return statistics


def _get_upper_triangle(width: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Return the indices of the upper triangle, and the factors that make its norm the matrix's Frobenius norm."""
    upper = np.triu_indices(width)
    return upper, np.where(upper[0] == upper[1], 1.0, np.sqrt(2))
