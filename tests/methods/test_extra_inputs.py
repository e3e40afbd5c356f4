"""A registered third input works in every method and command, without a change to any of them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wardround
from tests.support.datasets import LABELS, Consortium
from tests.support.noise import add_noise, capture_releases, fit_private_classifier
from tests.support.synthetic_features import SyntheticFeatures, compute_accuracy, fit_exact_classifier, generate_blobs
from wardround.data.reader import read_study_records
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.registry import ENCODERS
from wardround.errors import DataError
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.closed_form.moments import compute_within_scatter
from wardround.methods.closed_form.private import PrivateClosedForm
from wardround.methods.closed_form.private_statistics import compute_amplitudes
from wardround.methods.closed_form.statistics import compute_statistics
from wardround.methods.protocol import Site
from wardround.methods.registry import build_method
from wardround.models.classifier import deserialize_classifier

STUDY_SECTION = """
[extra_inputs.vitals]
kind = "numeric"
columns = ["pulse", "pressure"]
center = 100
scale = 10
"""


@pytest.fixture(scope="module", autouse=True)
def register_numeric_encoder():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ENCODERS, "numeric", "tests.support.numeric_encoder:NumericEncoder")
        yield


@pytest.fixture(scope="module")
def vitals_table(clinics):
    """The clinics' table with shuffled images and notes, so that only the vitals predict the label.

    The clinic "ash" records no vitals, and "fir" no notes.
    """
    rng, table = np.random.default_rng(0), pd.read_csv(clinics, keep_default_na=False)
    table["image"] = rng.permutation(table["image"])
    table["note"] = np.where(table["note"] == "", "", rng.choice(["seen today", "mild pain"], len(table)))
    means = np.array([[70, 85], [130, 85], [100, 135]])[table["label"].map(LABELS.index)]
    table[["pulse", "pressure"]] = np.where((table[["clinic"]] == "ash"), np.nan, rng.normal(means, 8).round())
    table.to_csv(path := clinics.with_name("vitals.csv"), index=False)
    return path


def add_vitals(dataset, vitals, has_vitals=True, **settings):
    """Return `dataset` with `vitals` (records, width) as a third input."""
    columns = [f"v{index}" for index in range(vitals.shape[1])]
    cells = np.where(np.reshape(has_vitals, (-1, 1)), vitals.astype(str), "")
    records = replace(
        dataset.raw_records, extra_cells=np.array([dict(zip(columns, row, strict=True)) for row in cells])
    )
    spec = {"kind": "numeric", "columns": columns, **settings}
    return EncodedDataset(records, dataset.study.replace(extra_inputs={"vitals": spec}))


@pytest.mark.parametrize("level", ["private", "masked"])
@pytest.mark.parametrize("method", ["closed-form", "refine"])
def test_numeric_input_trains_adapts_and_evaluates(tmp_path, vitals_table, tiny_encoders, home, method, level):
    options = {"method": method, "epsilon": 8 if level == "private" else None}
    consortium = Consortium(tmp_path, vitals_table, tiny_encoders, level, enroll=False, **options)
    consortium.study.write_text(consortium.study.read_text() + STUDY_SECTION)
    wardround.roster([consortium.enroll(name) for name in consortium.names], consortium.study)
    consortium.run_all_rounds()
    model_path = consortium.directory / "model"

    groups = wardround.evaluate(model_path, consortium.table, home=tmp_path / "outsider").groups
    assert groups["vitals"]["with"].accuracy.value > 0.9
    assert groups["vitals"]["without"].accuracy.value < 0.8
    assert set(groups) == {"note", "vitals"}

    wardround.adapt(model_path, consortium.tables["birch"], tmp_path / "adapted")
    test = consortium.table.query("split == 'test' and clinic == 'birch'")
    assert (wardround.Model.load(tmp_path / "adapted").predict(test) == test["label"]).mean() > 0.85


@pytest.mark.parametrize("method_name", ["closed-form", "refine"])
@given(
    seed=st.integers(0, 2**32),
    row_count=st.sampled_from([1, 2, 30]),
    scale=st.sampled_from([0, 1, 1e20]),
    required=st.booleans(),
)
def test_releases_respect_sensitivity_for_any_presence_pattern(method_name, seed, row_count, scale, required):
    rng, count = np.random.default_rng(seed), 12 + row_count
    patients = np.minimum(np.arange(count), 12)
    images, notes, vitals = rng.normal(1, 1, (3, count, 5)) * np.where(patients == 12, scale, 1)[:, None]
    has_text, has_vitals = rng.random((2, count)) < 0.6
    with pytest.MonkeyPatch.context() as patch:
        dataset = SyntheticFeatures(patch, "private").create_dataset(
            rng.integers(3, size=count), images, notes, has_text=has_text, patients=patients, labels=3, name=method_name
        )
        dataset = add_vitals(dataset, vitals, has_vitals | required, required=required)
        method, sites = build_method(dataset.study), [Site("", dataset.take(patients < 12)), Site("", dataset)]

        def check_step(step, *arguments):
            before, after = (capture_releases(step, *arguments, site) for site in sites)
            for name, (sums, bound, _) in before.items():
                assert np.linalg.norm(after[name][0] - sums) <= bound * (1 + 1e-9)
            return add_noise(after, 1, 1, rng)

        state = method.initialize_state(check_step(method.compute_enrollment))
        for _ in range(min(method.rounds, 2)):
            state = method.aggregate_updates(state, check_step(method.compute_update, state))


@pytest.mark.parametrize("pattern", range(4))
def test_compute_update_attains_sensitivity_for_each_presence_pattern(synthetic, rng, pattern):
    images, notes, vitals = rng.normal(size=(3, 6, 5))
    dataset = synthetic.create_dataset(np.arange(6) % 2, images, notes, has_text=bool(pattern & 1))
    dataset = add_vitals(dataset, vitals, bool(pattern & 2))
    method = PrivateClosedForm(dataset.study)
    state = method.initialize_state(
        add_noise(capture_releases(method.compute_enrollment, Site("", dataset)), 1, 1, rng)
    )
    sums, bound, _ = capture_releases(method.compute_update, state, Site("", dataset.take(np.arange(1))))["sums"]
    assert dataset.get_presence_patterns().tolist() == [pattern] * 6
    assert np.linalg.norm(sums) == pytest.approx(bound)


def test_compute_amplitudes_splits_budget_among_present_inputs(synthetic):
    dataset = add_vitals(synthetic.create_dataset([0, 1], np.eye(2), np.eye(2)), np.eye(2))
    squares = np.array(list(compute_amplitudes(dataset.inputs).values())) ** 2
    expected = [[1, 0.7, 0.7 / 1.2, 0.7 / 1.5], [0, 0.3, 0, 0.3 / 1.5], [0, 0, 0.5 / 1.2, 0.5 / 1.5]]
    np.testing.assert_allclose(squares, expected)


def test_compute_within_scatter_matches_residuals_for_overlapping_optional_inputs(synthetic, rng):
    targets = rng.integers(3, size=200)
    images, notes, vitals = (generate_blobs(rng, targets, 4, 3) for _ in range(3))
    has_text, has_vitals = (rng.random(200) < 0.6) & (targets != 2), rng.random(200) < 0.5
    dataset = add_vitals(synthetic.create_dataset(targets, images, notes, has_text=has_text), vitals, has_vitals)
    layout = ClosedForm(dataset.study).layout

    residuals = np.zeros((200, 13))
    for start, features, is_present in [(0, images, True), (4, notes, has_text), (8, vitals, has_vitals)]:
        for label in range(3):
            if (members := is_present & (targets == label)).any():
                residuals[members, start : start + 4] = features[members] - features[members].mean(axis=0)
    actual = compute_within_scatter(compute_statistics(dataset, layout), layout)
    np.testing.assert_allclose(actual, np.triu(residuals.T @ residuals), atol=2e-4)


def test_fit_heads_matches_study_of_present_inputs_for_each_pattern(synthetic, rng):
    targets = rng.integers(3, size=400)
    images, notes, vitals = (generate_blobs(rng, targets, 6, 2) for _ in range(3))
    has_text, has_vitals = rng.random((2, 400)) < 0.6
    image_only = synthetic.create_dataset(targets, images)
    with_text = synthetic.create_dataset(targets, images, notes, has_text=has_text)
    dataset = add_vitals(with_text, vitals, has_vitals)
    actual, patterns = fit_exact_classifier(dataset).predict_probabilities(dataset), dataset.get_presence_patterns()
    for pattern, subset_dataset in enumerate([image_only, with_text, add_vitals(image_only, vitals, has_vitals)]):
        expected = fit_exact_classifier(subset_dataset).predict_probabilities(subset_dataset)
        np.testing.assert_allclose(actual[patterns == pattern], expected[patterns == pattern], atol=1e-6)


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("trained_with_text", [False, True])
def test_classifier_uses_third_input_whether_or_not_second_was_trained(synthetic, rng, private, trained_with_text):
    targets, is_training = np.arange(3000) % 3, np.arange(3000) < 2000
    images, notes = rng.normal(size=(2, 3000, 6))
    dataset = synthetic.create_dataset(targets, images, notes, has_text=trained_with_text | ~is_training)
    dataset = add_vitals(dataset, rng.normal(4 * np.eye(3)[targets]))
    training, test = dataset.take(is_training), dataset.take(~is_training)
    classifier = fit_private_classifier(training, rng) if private else fit_exact_classifier(training)
    restored = deserialize_classifier(classifier.kind, dataset.study, *classifier.serialize())
    assert compute_accuracy(restored.predict_probabilities(test), test) > 0.95


def test_compute_record_digests_covers_extra_input(synthetic):
    dataset = synthetic.create_dataset([0, 1], np.eye(2))
    before, after = (add_vitals(dataset, np.array([[1], [value]])).compute_record_digests() for value in (2, 3))
    assert (before[0] == after[0], before[1] == after[1]) == (True, False)


def test_read_study_records_rejects_table_without_input_column(vitals_table):
    spec = {"kind": "numeric", "columns": ["pulse", "weight"]}
    with pytest.raises(DataError, match="'weight'"):
        read_study_records(vitals_table, wardround.Study(labels=LABELS, image={}, extra_inputs={"vitals": spec}))
