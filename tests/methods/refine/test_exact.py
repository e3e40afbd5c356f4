from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import wardround
from tests.support.synthetic_features import compute_accuracy, fit_exact_classifier, generate_blobs
from wardround.data.values import create_placeholder_id
from wardround.encoders.dataset import EncodedDataset
from wardround.methods.protocol import Aggregate, Site
from wardround.methods.refine.exact import FOLD_COUNT, assign_folds
from wardround.methods.refine.objective import Objective
from wardround.methods.registry import build_method
from wardround.models.classifier import deserialize_classifier
from wardround.models.refined import BasePredictions
from wardround.privacy.release import GaussianMechanism


def run_refine(dataset, sites=None, **settings):
    """The method and its state after each round. `sites` gives each record's site."""
    method = build_method(dataset.study.replace(method={**dataset.study.method.settings, "name": "refine", **settings}))
    sites = np.zeros(len(dataset)) if sites is None else sites
    states = [method.initialize_state(Aggregate())]
    while len(states) <= method.rounds:
        sums = {name: np.zeros(shape) for name, shape in method.get_update_shapes(states[-1]).items()}
        for site in np.unique(sites):
            release = GaussianMechanism(dataset.study.privacy, str(site), 1, b"")
            method.compute_update(states[-1], Site(str(site), dataset.take(sites == site)), release)
            assert {name: part.shape for name, part in release.tensors.items()} == method.get_update_shapes(states[-1])
            sums = {name: sums[name] + part for name, part in release.tensors.items()}
        states.append(method.aggregate_updates(states[-1], Aggregate(sums=sums)))
    return method, states[1:]


def fit_refined(dataset, sites=None, **settings):
    method, states = run_refine(dataset, sites, **settings)
    return method.build_classifier(states[-1])


def create_odd_word_dataset(synthetic, rng, count=600, labels=4, **options):
    """Each note has three words. Two are equal, and the other names the label: no linear head can read that."""
    targets = np.arange(count) % labels
    words = np.repeat((targets + rng.integers(1, labels, count))[:, None] % labels, 3, axis=1)
    words[np.arange(count), rng.integers(3, size=count)] = targets
    return synthetic.create_dataset(targets, generate_blobs(rng, targets, 12, 1.5), words, words_width=64, **options)


def compute_log_loss(classifier, dataset):
    return -np.log(classifier.predict_probabilities(dataset)[np.arange(len(dataset)), dataset.targets]).mean()


def test_first_round_equals_closed_form(synthetic, rng):
    dataset = create_odd_word_dataset(synthetic, rng, 120)
    method, states = run_refine(dataset, rounds=3)
    expected = fit_exact_classifier(dataset).predict_probabilities(dataset)
    np.testing.assert_array_equal(method.build_classifier(states[0]).predict_probabilities(dataset), expected)


def test_refine_learns_nonlinear_word_rule(synthetic, rng):
    training, test = create_odd_word_dataset(synthetic, rng), create_odd_word_dataset(synthetic, rng)
    model = fit_refined(training)
    assert compute_accuracy(model.base.predict_probabilities(test), test) < 0.7
    assert compute_accuracy(model.predict_probabilities(test), test) > 0.95
    assert compute_accuracy(fit_refined(training, buckets=0).predict_probabilities(test), test) < 0.7


def test_refine_equals_pooled_fit_for_single_label_sites(synthetic, rng):
    dataset = create_odd_word_dataset(synthetic, rng, 300)
    pooled, skewed = fit_refined(dataset), fit_refined(dataset, sites=dataset.targets)
    assert pooled.weights.any()
    np.testing.assert_allclose(skewed.predict_probabilities(dataset), pooled.predict_probabilities(dataset), atol=1e-8)


def test_build_objective_approximates_held_out_scores(synthetic, rng):
    targets = np.arange(3000) % 3
    whole = synthetic.create_dataset(targets, generate_blobs(rng, targets, 200, 2.5), shrinkage=0.1)
    training, test = whole.take(np.arange(600)), whole.take(np.arange(600, 3000))
    method, states = run_refine(training, rounds=3)
    base, test_accuracy = (
        method.build_classifier(states[0]).base,
        compute_accuracy(fit_exact_classifier(training).predict_probabilities(test), test),
    )
    assert compute_accuracy(base.predict_probabilities(training), training) > test_accuracy + 0.1
    leave_one_out = method.build_objective(states[0], training).base_predictions.probabilities
    assert compute_accuracy(leave_one_out, training) == pytest.approx(test_accuracy, abs=0.04)
    assert states[1].info["progress"]["held_out_loss"] == pytest.approx(compute_log_loss(base, test), abs=0.07)


@pytest.mark.parametrize("seed", range(3))
def test_refine_rejects_overfitted_head(synthetic, seed):
    rng, targets = np.random.default_rng(seed), np.arange(1120) % 4
    whole = synthetic.create_dataset(
        targets, generate_blobs(rng, targets, 8, 2), rng.integers(30, size=(len(targets), 10))
    )
    model, test = fit_refined(whole.take(np.arange(120)), ridge=1e-3), whole.take(np.arange(120, 1120))
    assert compute_log_loss(model, test) < compute_log_loss(model.base, test) + 0.01


def test_held_out_loss_is_non_increasing(synthetic, rng):
    _, states = run_refine(create_odd_word_dataset(synthetic, rng, 300), rounds=8, ridge=0.01)
    losses = [state.info["progress"]["held_out_loss"] for state in states[1:]]
    assert losses[-1] < losses[0] / 2
    assert (np.diff(losses) <= 0).all()


def test_refine_ignores_note_presence(synthetic, rng):
    """Label 0 nearly never has a note and label 1 never, as when their sites keep none."""
    targets = np.arange(1600) % 4
    images, notes = generate_blobs(rng, targets, 8, 2), np.ones((len(targets), 1))
    training = synthetic.create_dataset(targets, images, notes, has_text=(targets > 1) | (np.arange(1600) % 40 == 0))
    model = fit_refined(training)
    model = replace(model, weights=model.weights + 1e-3)
    with_note, without = (
        model.predict_probabilities(synthetic.create_dataset(targets, images, notes, has_text=b)) for b in (True, False)
    )
    np.testing.assert_allclose(with_note.mean(axis=0), 0.25, atol=0.04)
    np.testing.assert_allclose(without.mean(axis=0), 0.25, atol=0.04)
    np.testing.assert_allclose(with_note[:, 1], model.base.predict_probabilities(training)[:, 1])


def test_predict_probabilities_matches_training_logits(synthetic, rng):
    """This includes records whose base probabilities are clipped in training."""
    targets = np.arange(600) % 3
    dataset = synthetic.create_dataset(targets, generate_blobs(rng, targets, 8, 60))
    model = fit_refined(dataset)
    model, predictions = (
        replace(model, weights=rng.normal(size=len(model.weights))),
        BasePredictions.compute(model.base, dataset),
    )
    assert predictions.probabilities.min() < 1e-12
    objective = Objective(predictions, np.zeros((600, 3)), (targets + 1) % 3, dataset.patients)
    expected = -np.log(model.predict_probabilities(dataset)[np.arange(600), objective.targets])
    np.testing.assert_allclose(objective.compute_patient_losses(model.weights[None])[:, 0], expected)


def test_unseen_label_keeps_zero_probability(synthetic, rng):
    dataset = create_odd_word_dataset(synthetic, rng, 300)
    dataset = dataset.with_study(dataset.study.replace(labels=(*dataset.study.labels, "unseen")))
    model = fit_refined(dataset)
    assert model.weights.any()
    assert not model.predict_probabilities(dataset)[:, -1].any()


@pytest.mark.parametrize("input_names", [("images",), ("notes",), ("images", "notes")])
@pytest.mark.parametrize(
    ("count", "labels", "text_fraction"), [(1, 1, 1), (2, 2, 0), (5, 1, 0.5), (7, 3, 0.5), (40, 3, 0)]
)
def test_refine_gives_probabilities_for_few_records(synthetic, rng, input_names, count, labels, text_fraction):
    features = {name: rng.normal(size=(count, 4)) for name in input_names}
    has_text = (np.arange(count) < text_fraction * count) & ("notes" in input_names)
    dataset = synthetic.create_dataset(np.arange(count) % labels, **features, has_text=has_text, labels=3)
    np.testing.assert_allclose(fit_refined(dataset).predict_probabilities(dataset).sum(axis=1), 1)


def test_refined_classifier_round_trips_without_counts(synthetic, rng):
    dataset = create_odd_word_dataset(synthetic, rng, 300)
    model = fit_refined(dataset)
    config, tensors = model.serialize()
    assert {name.split("/")[0] for name in tensors} == {"start", "weights", "noted", "evidence"}
    restored = deserialize_classifier(model.kind, dataset.study, config, tensors)
    np.testing.assert_array_equal(restored.predict_probabilities(dataset), model.predict_probabilities(dataset))


def test_compute_update_names_site_with_non_finite_loss(synthetic, rng):
    dataset = create_odd_word_dataset(synthetic, rng, 60)
    method, states = run_refine(dataset, rounds=3)
    images = dataset.raw_records.images.copy()
    images[7, 0] = np.nan
    broken = EncodedDataset(replace(dataset.raw_records, images=images), dataset.study)
    with pytest.raises(wardround.WardroundError, match=r"site 'elm'.*NaN"):
        method.compute_update(states[0], Site("elm", broken), GaussianMechanism(dataset.study.privacy, "elm", 1, b""))


@pytest.mark.parametrize("has_ids", [True, False])
def test_assign_folds_is_independent_of_other_patients(synthetic, rng, has_ids):
    placeholders = np.array([create_placeholder_id(row) for row in range(200)])
    patients = np.arange(200) // 2 if has_ids else placeholders
    dataset = synthetic.create_dataset(np.arange(200) % 2, rng.normal(size=(200, 3)), patients=patients)
    rows = rng.permutation(200)[:50]
    part = dataset.take(rows)
    if not has_ids:  # another file has its own row numbers
        part = EncodedDataset(replace(part.raw_records, patients=placeholders[:50]), dataset.study)
    np.testing.assert_array_equal(assign_folds(part)[part.patients], assign_folds(dataset)[dataset.patients][rows])
    assert set(assign_folds(dataset)) == set(range(FOLD_COUNT))


def test_base_method_narrows_default_image_width_with_notes(synthetic, rng):
    def get_image_width(notes, **settings):
        study = synthetic.create_dataset([0, 1], rng.normal(size=(2, 3072)), notes, name="refine", **settings).study
        return build_method(study).base_method.layout.blocks["image"].width

    notes = np.ones((2, 4))
    assert (get_image_width(None), get_image_width(notes), get_image_width(notes, image_width=3072)) == (
        3072,
        2304,
        3072,
    )


@pytest.mark.slow
def test_refine_outperforms_closed_form_on_template_notes(shared_data, tiny_encoders):
    """Text alone and an untrained encoder keep this fast. No classifier can exceed 0.893."""
    table = pd.read_csv(shared_data / "chest5" / "notes.csv")[["label", "patient", "split", "note_a"]]
    options = {"text": "note_a", "text_encoder": tiny_encoders["text_encoder"], "alpha": 0.1, "compare": False}
    base, better = wardround.simulate(table, methods=["closed-form", "refine"], **options)["runs"]
    assert better["macro_f1"] > max(base["macro_f1"] + 0.02, 0.8)
