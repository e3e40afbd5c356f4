"""Trained networks as classifiers, alone or voting. Only the weights that training changes are saved."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self, override

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.errors import FileFormatError
from wardround.models.classifier import Classifier, Tensors
from wardround.models.neural.fedmme import FedMMEConfig
from wardround.models.neural.network import Network, NetworkConfig
from wardround.models.neural.omnimed import OmniMedConfig
from wardround.models.neural.pfin import PFinConfig
from wardround.serialization import add_prefix, strip_prefix
from wardround.study import Study, validate_config

NETWORK_FAMILIES: dict[str, type[NetworkConfig]] = {
    "omnimed": OmniMedConfig,
    "pfin": PFinConfig,
    "fedmme": FedMMEConfig,
}
# Stored: keys of a classifier's JSON, and tensor names of the class-aware vote.
FAMILY_KEY, CONFIG_KEY = "family", "design"
MEMBERS_PREFIX, SHARES_NAME = "members", "shares"


class NetworkClassifier(Classifier):
    """One network."""

    kind = "network"

    def __init__(self, study: Study, config: NetworkConfig, weights: Tensors) -> None:
        self.study = study
        self.config = config
        self.weights = weights

    @cached_property
    def network(self) -> Network:
        return self.config.build_network(self.study, self.weights)

    @override
    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        return self.network.predict_probabilities(dataset)

    @override
    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        return _serialize_config(self.config), self.weights

    @classmethod
    @override
    def deserialize(cls, study: Study, config: dict[str, Any], tensors: Tensors) -> Self:
        return cls(study, _deserialize_config(config), tensors)


class VotingClassifier(Classifier):
    """A plurality vote of networks with one architecture. `members` holds each network's weights."""

    kind = "vote"

    def __init__(self, study: Study, config: NetworkConfig, members: Sequence[Tensors]) -> None:
        self.study = study
        self.config = config
        self.members = members

    def predict_member_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        """Return (members, records, labels). One network is on the device at a time."""
        network = self.config.build_network(self.study)
        probabilities = []
        for weights in self.members:
            network.load_weights(weights)
            probabilities.append(network.predict_probabilities(dataset))
        return np.stack(probabilities)

    @override
    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        return compute_plurality_vote(self.predict_member_probabilities(dataset))

    @override
    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        return _serialize_config(self.config), pack_members(self.members)

    @classmethod
    @override
    def deserialize(cls, study: Study, config: dict[str, Any], tensors: Tensors) -> Self:
        return cls(study, _deserialize_config(config), unpack_members(tensors))


class ClassAwareVotingClassifier(VotingClassifier):
    """A vote that weights each member, per label, by `shares` (members, labels) of that label's training records."""

    kind = "class-aware vote"

    def __init__(self, study: Study, config: NetworkConfig, members: Sequence[Tensors], shares: np.ndarray) -> None:
        super().__init__(study, config, members)
        self.shares = shares

    @override
    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        return compute_class_aware_vote(self.predict_member_probabilities(dataset), self.shares)

    @override
    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        config, tensors = super().serialize()
        return config, add_prefix(MEMBERS_PREFIX, tensors) | {SHARES_NAME: self.shares}

    @classmethod
    @override
    def deserialize(cls, study: Study, config: dict[str, Any], tensors: Tensors) -> Self:
        members = unpack_members(strip_prefix(MEMBERS_PREFIX, tensors))
        return cls(study, _deserialize_config(config), members, tensors[SHARES_NAME])


def compute_plurality_vote(probabilities: np.ndarray) -> np.ndarray:
    """Return the vote shares (records, labels) for the members' `probabilities` (members, records, labels).

    The mean probability counts as one more vote. No label gets all of it unless the vote is unanimous, so it breaks a
    tie and never changes the winner otherwise.
    """
    member_count, _, label_count = probabilities.shape
    votes = np.eye(label_count)[probabilities.argmax(axis=2)].sum(axis=0)
    return (votes + probabilities.mean(axis=0)) / (member_count + 1)


def compute_label_shares(counts: np.ndarray) -> np.ndarray:
    """Return n_kc / N_c for `counts` (members, labels), with zeros for a label that no member has."""
    return counts / np.maximum(counts.sum(axis=0), 1)


def compute_class_aware_vote(probabilities: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Compute Σ_k (n_kc / N_c) p_k(c | x), normalised over the labels c.

    Args:
        probabilities: (members, records, labels).
        shares: (members, labels), from `compute_label_shares`.

    Returns:
        (records, labels).
    """
    scores = np.einsum("kc,krc->rc", shares, probabilities) + np.finfo(float).tiny
    return scores / scores.sum(axis=1, keepdims=True)


def pack_members(members: Sequence[Tensors]) -> Tensors:
    """Merge the members' weights, prefixing each name with the member's index."""
    return {
        name: tensor
        for index, weights in enumerate(members)
        for name, tensor in add_prefix(str(index), weights).items()
    }


def unpack_members(tensors: Tensors) -> list[Tensors]:
    """Invert `pack_members`."""
    return [strip_prefix(str(index), tensors) for index in range(len({name.split("/")[0] for name in tensors}))]


def _serialize_config(config: NetworkConfig) -> dict[str, Any]:
    """Return the network's settings as JSON, without the training settings that a subclass adds."""
    fields = set(NETWORK_FAMILIES[config.family].model_fields)
    return {FAMILY_KEY: config.family, CONFIG_KEY: config.model_dump(include=fields)}


def _deserialize_config(config: dict[str, Any]) -> NetworkConfig:
    family = config[FAMILY_KEY]
    if family not in NETWORK_FAMILIES:
        raise FileFormatError(f"The model's network family {family!r} needs a newer wardround. Upgrade wardround.")
    return validate_config(NETWORK_FAMILIES[family], config[CONFIG_KEY], "The model's network")
