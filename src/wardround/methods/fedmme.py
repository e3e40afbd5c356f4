"""FedMME (its Algorithm 1): each site trains a network on images and generated reports, and the networks vote."""

from dataclasses import replace
from typing import Literal, override

import numpy as np
import torch

from wardround.encoders.device import get_device_config
from wardround.methods.fedensemble import VotingMethod, get_active_updates
from wardround.methods.protocol import Aggregate, Release, ServerState, Shapes, Site
from wardround.methods.sgd import SgdTrainingConfig
from wardround.methods.training import Trainer
from wardround.models.classifier import Classifier
from wardround.models.neural.classifiers import (
    MEMBERS_PREFIX,
    SHARES_NAME,
    ClassAwareVotingClassifier,
    compute_label_shares,
    unpack_members,
)
from wardround.models.neural.network import Network
from wardround.serialization import add_prefix, strip_prefix
from wardround.study import Study

LABEL_COUNTS = "counts"  # stored: a tensor name of the class-aware update


class FedMMESettings(SgdTrainingConfig):
    """The paper's `vote` is "equal"."""

    vote: Literal["equal", "class-aware"] = "equal"


class FedMME(VotingMethod[FedMMESettings]):
    name = "fedmme"
    settings_class = FedMMESettings


class ClassAwareFedMME(FedMME):
    """Sites train with logit adjustment. A site's vote has zero weight on a label that it has no record of."""

    update_description = "a whole network trained on this site's records, and how many of them have each label"

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        return super().get_update_shapes(state) | {LABEL_COUNTS: (len(self.study.labels),)}

    @override
    def compute_update(self, state: ServerState, site: Site, release: Release) -> None:
        super().compute_update(state, site, release)
        release(LABEL_COUNTS, self._count_labels(site))

    @override
    def create_trainer(self, network: Network, state: ServerState, site: Site) -> Trainer:
        if not self.settings.balanced_sampler:  # balanced batches have a uniform prior
            counts = torch.tensor(self._count_labels(site) + 1, dtype=torch.float32, device=get_device_config().device)
            network.log_prior = (counts / counts.sum()).log()
        return super().create_trainer(network, state, site)

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        next_state = super().aggregate_updates(state, aggregate)
        shares = compute_label_shares(np.stack([update[LABEL_COUNTS] for update in get_active_updates(aggregate)]))
        return replace(next_state, tensors=add_prefix(MEMBERS_PREFIX, next_state.tensors) | {SHARES_NAME: shares})

    @override
    def build_classifier(self, state: ServerState) -> Classifier:
        members = unpack_members(strip_prefix(MEMBERS_PREFIX, state.tensors))
        return ClassAwareVotingClassifier(self.study, self.settings, members, state.tensors[SHARES_NAME])

    def _count_labels(self, site: Site) -> np.ndarray:
        return np.bincount(site.dataset.targets, minlength=len(self.study.labels))


def build_fedmme(study: Study) -> FedMME:
    """Return the variant that the setting `vote` selects."""
    return ClassAwareFedMME(study) if study.method.settings.get("vote") == "class-aware" else FedMME(study)
