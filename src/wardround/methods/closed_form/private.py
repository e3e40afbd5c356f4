"""`closed-form` at the `private` level: enrollment fixes a common centre, and one noisy round gives the model."""

from functools import cached_property
from itertools import compress
from typing import override

import numpy as np
import scipy

from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.inputs import StudyInputs
from wardround.encoders.public_basis import load_study_bases
from wardround.errors import ProtocolError
from wardround.methods.closed_form.exact import ClosedFormSettings
from wardround.methods.closed_form.groups import count_groups
from wardround.methods.closed_form.private_fit import fit_private_heads
from wardround.methods.closed_form.private_statistics import (
    ENROLLMENT_BUDGET_FRACTION,
    PUBLIC_DATA_ENROLLMENT_FRACTION,
    NoisyStatistics,
    center_projections,
    compute_enrollment_vector,
    compute_round_vector,
    get_projection_widths,
    get_segment_sizes,
    serialize_statistics,
    unpack_round_vector,
)
from wardround.methods.closed_form.projection import (
    MAX_PROJECTION_WIDTH,
    build_basis_projection,
    build_public_projection,
)
from wardround.methods.protocol import Aggregate, Method, Release, ServerState, Shapes, Site
from wardround.models.centred import (
    CentredClassifier,
    Projections,
    PublicDataProjection,
    concatenate_inputs,
    deserialize_projections,
    project_inputs,
    serialize_projections,
)
from wardround.privacy.accounting import compute_mu
from wardround.study import Study

_ENROLLMENT_TENSOR, _ROUND_TENSOR = "centre", "sums"  # stored
LOW_SNR_KEY = "drowned"  # stored in `ServerState.info`


class PrivateClosedForm(Method[ClosedFormSettings]):
    """The private estimator. It spends `budget_fraction` of the study's privacy budget."""

    name = "closed-form"
    settings_class = ClosedFormSettings
    levels = ("private",)
    multi_label = True

    def __init__(self, study: Study, budget_fraction: float = 1.0) -> None:
        super().__init__(study)
        self.budget_fraction = budget_fraction
        # An input without public data needs an accurate centre from the enrollments.
        is_centred = study.inputs.keys() <= study.public_data.keys()
        self.enrollment_fraction = PUBLIC_DATA_ENROLLMENT_FRACTION if is_centred else ENROLLMENT_BUDGET_FRACTION

    @cached_property
    def public_projections(self) -> Projections:
        bases = load_study_bases(self.study)
        return {
            name: build_basis_projection(PublicDataProjection, bases[name], self.settings.get_max_width(encoder))
            if name in bases
            else build_public_projection(self.study, name, self.settings.get_max_width(encoder))
            for name, encoder in StudyInputs(self.study).encoders.items()
        }

    @property
    def mu(self) -> float:
        """The Gaussian DP parameter of enrollment and the round together."""
        return compute_mu(self.study.privacy.epsilon, self.study.privacy.delta) * self.budget_fraction**0.5

    @override
    def compute_enrollment(self, site: Site, release: Release) -> None:
        vector = compute_enrollment_vector(site.dataset, self.public_projections)
        release(_ENROLLMENT_TENSOR, vector, sensitivity=1.0, share=self.budget_fraction * self.enrollment_fraction)

    @override
    def initialize_state(self, enrollment: Aggregate) -> ServerState:
        total = enrollment.sums.get(_ENROLLMENT_TENSOR, np.empty(0))
        if len(total) != (expected_length := sum(get_projection_widths(self.public_projections).values()) + 1):
            raise ProtocolError(
                f"The cards on the roster hold {len(total)} enrollment sums, but this study needs {expected_length}. "
                "Install the same version of wardround at every site, and enroll in a new study."
            )
        return ServerState(tensors=serialize_projections(center_projections(total, self.mu, self.public_projections)))

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        widths = get_projection_widths(self._get_projections(state))
        return {_ROUND_TENSOR: (sum(get_segment_sizes(widths, count_groups(self.study))),)}

    @override
    def compute_update(self, state: ServerState, site: Site, release: Release) -> None:
        vector = compute_round_vector(site.dataset, self._get_projections(state), self.study.public_data)
        release(_ROUND_TENSOR, vector, sensitivity=1.0, share=self.budget_fraction * (1 - self.enrollment_fraction))

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        statistics = self._unpack_statistics(aggregate)
        fit = fit_private_heads(self.study, statistics, self.settings.shrinkage)
        totals = serialize_statistics(statistics) if self.study.format >= 2 else {}
        classifier = CentredClassifier(self.study, self._get_projections(state), fit.heads, fit.optimism, totals)
        low_snr_labels = list(compress(self.study.labels, fit.is_low_snr))
        return ServerState(state.round + 1, classifier.serialize()[1], {LOW_SNR_KEY: low_snr_labels})

    @override
    def build_classifier(self, state: ServerState) -> CentredClassifier:
        return CentredClassifier.deserialize(self.study, {}, state.tensors)

    @override
    def get_low_snr_labels(self, state: ServerState) -> tuple[str, ...]:
        return tuple(state.info.get(LOW_SNR_KEY, ()))

    def compute_rows(self, state: ServerState, dataset: EncodedDataset) -> np.ndarray:
        """Return (records, width) the concatenated vectors that enter the Gram matrices."""
        return concatenate_inputs(project_inputs(self._get_projections(state), dataset))

    def unpack_gram(self, aggregate: Aggregate) -> np.ndarray:
        """Return (width, width) the noisy Gram matrix of `compute_rows`. No term between two inputs is released."""
        return scipy.linalg.block_diag(*(totals.gram for totals in self._unpack_statistics(aggregate).values()))

    def _get_projections(self, state: ServerState) -> Projections:
        return deserialize_projections(self.study, state.tensors)

    def _unpack_statistics(self, aggregate: Aggregate) -> dict[str, NoisyStatistics]:
        vector, group_count = aggregate.sums[_ROUND_TENSOR], count_groups(self.study)
        # The width was chosen at enrollment, and the length of the vector determines it.
        choices = (get_projection_widths(self.public_projections, width) for width in range(MAX_PROJECTION_WIDTH + 1))
        widths = next(widths for widths in choices if sum(get_segment_sizes(widths, group_count)) == len(vector))
        return unpack_round_vector(vector, aggregate.noise[_ROUND_TENSOR], widths, group_count, self.study.public_data)
