"""`closed-form` without noise: one round of sufficient statistics gives the model of the pooled records."""

from functools import cached_property
from typing import override

from pydantic import Field

from wardround.encoders.blocks import BlockLayout, BlockWidths
from wardround.errors import DataError
from wardround.methods.closed_form.fit import fit_heads, fit_one_vs_rest
from wardround.methods.closed_form.groups import count_groups
from wardround.methods.closed_form.statistics import SufficientStatistics, compute_statistics
from wardround.methods.protocol import Aggregate, Method, Release, ServerState, Shapes, Site
from wardround.models.classifier import Classifier
from wardround.models.heads import deserialize_heads
from wardround.models.leave_one_out import LeaveOneOutTransform
from wardround.models.linear import LinearClassifier


class ClosedFormSettings(BlockWidths):
    """`shrinkage` is in units of a block's mean eigenvalue. If None, it is selected for each block."""

    shrinkage: float | None = Field(None, ge=1e-6, le=1e6)


class ClosedForm(Method[ClosedFormSettings]):
    name = "closed-form"
    settings_class = ClosedFormSettings
    levels = ("masked", "open")
    multi_label = True

    @cached_property
    def layout(self) -> BlockLayout:
        return BlockLayout(self.study, BlockWidths(**self.settings.model_dump(include=set(BlockWidths.model_fields))))

    @override
    def initialize_state(self, enrollment: Aggregate) -> ServerState:
        return ServerState()

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        pattern_count = self.layout.inputs.pattern_count
        return SufficientStatistics.get_shapes(self.layout.width, count_groups(self.study), pattern_count)

    @override
    def compute_update(self, state: ServerState, site: Site, release: Release) -> None:
        for name, sums in compute_statistics(site.dataset, self.layout).to_tensors().items():
            release(name, sums)

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        statistics = SufficientStatistics.from_tensors(aggregate.sums)
        if not statistics.record_counts.any():
            raise DataError("No site has a training record. Check the sites' tables and their split column.")
        arguments = statistics, self.layout, self.settings.shrinkage
        fit = fit_one_vs_rest(*arguments) if self.study.multi_label else fit_heads(*arguments)
        tensors = fit.heads.to_tensors() | fit.leave_one_out.to_tensors()
        for name, heads in fit.by_input.items():
            tensors |= heads.to_tensors(self._get_prefix(name))
        return ServerState(state.round + 1, tensors, {"shrinkage": fit.shrinkage})

    @override
    def build_classifier(self, state: ServerState) -> LinearClassifier:
        transform = LeaveOneOutTransform.from_tensors(state.tensors) if self.study.format >= 2 else None
        return LinearClassifier(self.layout, deserialize_heads(self.study, state.tensors), transform)

    def build_input_classifiers(self, state: ServerState) -> dict[str, Classifier]:
        """Return the classifier of each input alone, by input name. All of them read datasets of this study."""
        return {
            name: LinearClassifier(self.layout, deserialize_heads(self.study, state.tensors, self._get_prefix(name)))
            for name in self.study.inputs
        }

    def _get_prefix(self, input_name: str) -> str:
        return f"{input_name}." if len(self.study.inputs) > 1 else ""
