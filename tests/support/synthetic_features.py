"""Datasets whose features are given directly, for testing methods without a pretrained encoder."""

import numpy as np

from wardround.data.records import Records
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.image import ImageEncoder
from wardround.encoders.registry import ENCODERS
from wardround.encoders.text import TextEncoder
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.closed_form.fit import fit_heads
from wardround.methods.closed_form.statistics import compute_statistics
from wardround.models.linear import LinearClassifier
from wardround.study import Columns, Study


class IdentityImageEncoder(ImageEncoder):
    """An image is its own feature vector. The encoder's name is the width."""

    def get_feature_width(self, pooling):
        return int(self.spec.encoder)

    def get_basis_path(self):
        return None

    def encode(self, values, pooling):
        return values.astype(np.float32)


class IdentityTextEncoder(TextEncoder):
    """A note lists its features, separated by spaces. The encoder's name is the width."""

    def get_feature_width(self, pooling):
        return int(self.spec.encoder)

    def encode(self, values, pooling):
        zeros = [0] * self.get_feature_width(pooling)
        return np.array([note.split() or zeros for note in values], np.float32).reshape(-1, len(zeros))


class SyntheticFeatures:
    """Registers the identity encoders, and creates datasets for them at the privacy level `level`."""

    def __init__(self, monkeypatch, level="open"):
        self.level = level
        monkeypatch.setitem(ENCODERS, "image", f"{__name__}:IdentityImageEncoder")
        monkeypatch.setitem(ENCODERS, "text", f"{__name__}:IdentityTextEncoder")

    def create_dataset(
        self, targets, images=None, notes=None, *, has_text=True, patients=None, labels=None, epsilon=4, **settings
    ):
        """`images` and `notes` are (records, width). `targets` of shape (records, labels) give a multi-label study."""
        multi_label = np.ndim(targets) == 2
        cells = ["|".join(map(str, np.flatnonzero(row))) for row in targets] if multi_label else targets
        features = {"image": images, "text": notes}
        study = Study(
            labels=tuple(map(str, range(targets.shape[1] if multi_label else labels or max(targets) + 1))),
            multi_label=multi_label,
            privacy={"level": self.level, "epsilon": epsilon},
            method={"words_width": 0} | settings,
            **{name: {"encoder": str(rows.shape[1])} for name, rows in features.items() if rows is not None},
        )
        index = np.arange(len(targets))
        texts = [""] * len(index) if notes is None else [" ".join(map(str, row)) for row in notes.tolist()]
        records = Records(
            source="synthetic",
            columns=Columns(),
            rows=index + 1,
            patients=index if patients is None else patients,
            notes=np.where(has_text, np.array(texts, dtype=object), ""),
            images=images,
            labels=np.asarray(cells).astype(str),
        )
        return EncodedDataset(records, study)


def fit_exact_classifier(dataset):
    """Return the closed-form classifier of `dataset`, without noise."""
    method = ClosedForm(dataset.study)
    fit = fit_heads(compute_statistics(dataset, method.layout), method.layout, method.settings.shrinkage)
    return LinearClassifier(method.layout, fit.heads)


def generate_blobs(rng, targets, width, distance):
    """Return features of about unit norm with a decaying spectrum. Classes are `distance` standard deviations apart."""
    latent = rng.normal(size=(len(targets), width))
    latent[np.arange(len(targets)), targets] += distance / np.sqrt(2)
    rotation = np.linalg.qr(np.random.default_rng(width).normal(size=(width, width)))[0]
    return (latent / np.sqrt(1 + np.arange(width) / 3)) @ rotation / 4 + 0.1


def compute_accuracy(probabilities, dataset):
    return (probabilities.argmax(axis=1) == dataset.targets).mean()
