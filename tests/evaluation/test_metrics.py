import json
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from tests.support.predictions import compute_pooled_counts, draw_predictions, get_label_names, select_rows
from wardround.evaluation.counts import CountLayout, Counts, LabeledPredictions, compute_counts
from wardround.evaluation.local import score_predictions
from wardround.evaluation.metrics import compute_scores

OVERALL_METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "auroc", "calibration_error")
LABEL_METRICS = ("sensitivity", "specificity", "ppv", "npv", "f1", "auroc")


def score_sample(sample, multi_label=False):
    return score_predictions(
        sample.truth, sample.probabilities, sample.predicted, sample.patients, get_label_names(sample), multi_label
    )


def get_metrics(scores):
    by_label = {
        f"{name} {label}": getattr(label_scores, name)
        for label, label_scores in scores.labels.items()
        for name in LABEL_METRICS
    }
    return {name: getattr(scores, name) for name in OVERALL_METRICS} | by_label


def get_values(scores):
    return {name: metric.value for name, metric in get_metrics(scores).items()}


def compute_expected_values(sample, multi_label):
    truth, predicted, expected = sample.truth, sample.predicted, {}
    for label, actual, predicted_labels, probability in zip(
        get_label_names(sample), truth.T, predicted.T, sample.probabilities.T, strict=True
    ):
        options = {"zero_division": np.nan}
        expected |= {
            f"sensitivity {label}": metrics.recall_score(actual, predicted_labels, **options),
            f"specificity {label}": metrics.recall_score(~actual, ~predicted_labels, **options),
            f"ppv {label}": metrics.precision_score(actual, predicted_labels, **options),
            f"npv {label}": metrics.precision_score(~actual, ~predicted_labels, **options),
            f"f1 {label}": metrics.f1_score(actual, predicted_labels, **options),
            f"auroc {label}": metrics.roc_auc_score(actual, probability) if 0 < actual.mean() < 1 else np.nan,
        }
    if multi_label:
        both = [
            metrics.balanced_accuracy_score(*pair) for pair in zip(truth.T, predicted.T, strict=True) if pair[0].std()
        ]
        expected["balanced_accuracy"] = np.mean(both)
        expected["macro_f1"] = metrics.f1_score(truth, predicted, average="macro", zero_division=np.nan)
        outcome, confidence = truth.ravel(), sample.probabilities.ravel()
    else:
        expected["balanced_accuracy"] = metrics.balanced_accuracy_score(truth.argmax(axis=1), predicted.argmax(axis=1))
        expected["macro_f1"] = metrics.f1_score(truth.argmax(axis=1), predicted.argmax(axis=1), average="macro")
        outcome, confidence = (truth & predicted).any(axis=1), sample.probabilities.max(axis=1)
    observed, mean_confidence = calibration_curve(
        outcome.astype(int), confidence, n_bins=15, strategy="uniform", pos_label=1
    )
    sizes = np.histogram(confidence, 15, (0, 1))[0]
    expected["calibration_error"] = np.average(abs(observed - mean_confidence), weights=sizes[sizes > 0])
    expected["accuracy"] = metrics.accuracy_score(truth, predicted)
    expected["auroc"] = np.nanmean([expected[f"auroc {label}"] for label in get_label_names(sample)])
    return {name: None if np.isnan(value) else value for name, value in expected.items()}


@given(st.integers(0, 999), st.integers(1, 80), st.booleans())
def test_score_predictions_matches_scikit_learn_or_gives_reason(seed, patients, multi_label):
    sample = draw_predictions(np.random.default_rng(seed), patients, rows=3, multi_label=multi_label)
    scores = score_sample(sample, multi_label)
    with warnings.catch_warnings(action="ignore"):
        assert get_values(scores) == pytest.approx(compute_expected_values(sample, multi_label), abs=1e-9)
    for metric in get_metrics(scores).values():
        assert metric.reason if metric.value is None else 0 <= metric.low <= metric.value <= metric.high <= 1
    json.dumps(scores.model_dump(mode="json"), allow_nan=False)
    assert (scores.records, scores.patients) == (len(sample.truth), patients)


@pytest.mark.parametrize("multi_label", [False, True])
def test_compute_scores_of_summed_site_counts_equals_pooled_scores(multi_label):
    sample = draw_predictions(np.random.default_rng(0), 900, rows=3, temperature=0.3, multi_label=multi_label)
    # The first site has one label only, and the last has no records.
    site = np.where(sample.truth[:, 0] & (sample.truth.sum(axis=1) == 1), 0, 1 + sample.patients % 2)
    sites = [compute_pooled_counts(select_rows(sample, site == number), multi_label=multi_label) for number in range(4)]
    total = {name: sum(counts.sums[name] for counts in sites) for name in sites[0].sums}
    merged, pooled = compute_scores(Counts(sites[0].layout, total)), score_sample(sample, multi_label)
    for name, metric in get_metrics(merged).items():
        expected = get_metrics(pooled)[name].model_dump()
        assert metric.model_dump() == pytest.approx(expected, abs=2e-4 if "auroc" in name else 1e-9), name
    assert merged.confusion == pooled.confusion
    assert compute_scores(sites[0]).auroc.value is None
    assert str(compute_scores(sites[0]).labels["a"].auroc) == "undefined (every record has this label)"
    assert str(compute_scores(sites[0]).labels["b"].sensitivity) == "undefined (no case of this label)"
    assert set(get_values(compute_scores(sites[3])).values()) == {None}


def test_compute_scores_matches_scikit_learn_curves_and_confusion_matrix():
    sample = draw_predictions(np.random.default_rng(1), 2000)
    scores, true, predicted_labels = (
        compute_scores(compute_pooled_counts(sample)),
        sample.truth.argmax(axis=1),
        sample.predicted.argmax(axis=1),
    )
    assert scores.confusion == metrics.confusion_matrix(true, predicted_labels).tolist()
    exact = np.column_stack(metrics.roc_curve(true == 1, sample.probabilities[:, 1], drop_intermediate=False)[:2])
    curve = np.array(scores.labels["b"].roc)
    assert curve[[0, -1]].tolist() == [[0, 0], [1, 1]]
    assert 50 < len(curve) <= 101
    assert abs(curve[:, None] - exact).sum(axis=2).min(axis=1).max() < 2e-6
    observed, mean_confidence = calibration_curve(
        true == predicted_labels, sample.probabilities.max(axis=1), n_bins=15, strategy="uniform"
    )
    assert [point.observed for point in scores.reliability] == pytest.approx(observed)
    assert [point.confidence for point in scores.reliability] == pytest.approx(mean_confidence)


def test_score_predictions_gives_wilson_interval_unchanged_by_duplicate_records():
    sample = draw_predictions(np.random.default_rng(2), 150)
    original, duplicated = score_sample(sample), score_sample(select_rows(sample, np.repeat(np.arange(150), 6)))
    expected = binomtest(round(original.accuracy.value * 150), 150).proportion_ci(method="wilson")
    assert (original.accuracy.low, original.accuracy.high) == pytest.approx(expected)
    for name, metric in get_metrics(duplicated).items():
        assert metric.model_dump() == pytest.approx(get_metrics(original)[name].model_dump(), abs=1e-6), name


def test_score_predictions_gives_narrow_interval_for_independent_records_of_a_patient():
    rng = np.random.default_rng(3)
    sample = draw_predictions(rng, 3000)
    regrouped = LabeledPredictions(sample.truth, sample.probabilities, sample.predicted, np.arange(3000) % 300)
    independent, clustered = score_sample(sample).accuracy, score_sample(regrouped).accuracy
    assert clustered.high - clustered.low < 1.25 * (independent.high - independent.low)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("noisy", "patients"), [(False, 120), (True, 900)])
def test_compute_scores_intervals_cover_true_values_with_clustered_records(noisy, patients, multi_label):
    rng, options = np.random.default_rng(4), {"rows": 6, "temperature": 0.7, "multi_label": multi_label}
    truth, covered = get_values(score_sample(draw_predictions(rng, 30_000, **options), multi_label)), {}
    for _ in range(200):
        sample = draw_predictions(rng, patients, **options)
        scores = (
            compute_scores(compute_pooled_counts(sample, rng, multi_label=multi_label))
            if noisy
            else score_sample(sample, multi_label)
        )
        for name, metric in get_metrics(scores).items():
            if metric.value is not None:
                covered.setdefault(name, []).append(metric.low <= truth[name] <= metric.high)
    rates = {name: np.mean(hits) for name, hits in covered.items() if len(hits) >= 150}
    assert {"accuracy", "balanced_accuracy", "macro_f1", "calibration_error", "auroc a"} <= set(rates)
    assert min(rates.values()) >= 0.9, rates
    assert 0.94 <= np.mean(list(rates.values())) <= 0.985, rates


def test_compute_scores_leaves_rare_label_undefined_under_noise_and_widens_macro_interval():
    rng = np.random.default_rng(5)
    scores = compute_scores(compute_pooled_counts(draw_predictions(rng, 600, (0.4, 0.3, 0.295, 0.005)), rng))
    assert "privacy noise" in scores.labels["d"].sensitivity.reason
    assert scores.labels["d"].roc == []
    assert scores.balanced_accuracy.high - scores.balanced_accuracy.low > 1 / 4
    assert set(get_values(compute_scores(compute_pooled_counts(draw_predictions(rng, 0), rng))).values()) == {None}


@pytest.mark.parametrize("multi_label", [False, True])
def test_compute_counts_sensitivities_are_tight(multi_label):
    rng, layout = np.random.default_rng(6), CountLayout.create_mergeable(tuple("abcd"), multi_label, noisy=True)
    max_norms = dict.fromkeys(layout.sensitivities, 0.0)
    for _ in range(300):
        records = rng.choice([1, 1, 2, 40])
        sample = draw_predictions(rng, records, separation=rng.choice([0.1, 2, 30]), multi_label=multi_label)
        truth = rng.random((records, 4)) < rng.choice([0, 0.5, 1]) if multi_label else np.roll(sample.truth, 1, axis=1)
        sums = compute_counts(
            layout, LabeledPredictions(truth, sample.probabilities, sample.predicted, np.zeros(records, int))
        )
        assert sums.keys() == max_norms.keys()
        max_norms = {name: max(size, np.linalg.norm(sums[name])) for name, size in max_norms.items()}
    assert max_norms == pytest.approx(layout.sensitivities, rel=1e-6)
