import numpy as np
import pytest

from tests.support.synthetic_features import fit_exact_classifier, generate_blobs
from wardround.errors import DataError
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.protocol import Aggregate, Site
from wardround.models.classifier import deserialize_classifier


@pytest.fixture
def features(rng):
    targets = rng.integers(3, size=300)
    return targets, generate_blobs(rng, targets, 60, 2), generate_blobs(rng, targets, 12, 2)


def run_round(datasets):
    method, total = ClosedForm(datasets[0].study), {}
    state = method.initialize_state(Aggregate())
    for dataset in datasets:
        method.compute_update(
            state, Site("site", dataset), lambda name, sums: total.update({name: total.get(name, 0) + sums})
        )
    assert {name: sums.shape for name, sums in total.items()} == method.get_update_shapes(state)
    return method, method.aggregate_updates(state, Aggregate(sums=total))


def test_aggregate_updates_equals_pooled_fit_for_single_label_sites(synthetic, features):
    dataset = synthetic.create_dataset(*features, has_text=features[0] != 1, words_width=16)
    method, state = run_round([dataset.take(dataset.targets == label) for label in range(3)])
    np.testing.assert_array_equal(
        method.build_classifier(state).compute_logits(dataset), fit_exact_classifier(dataset).compute_logits(dataset)
    )


def test_build_input_classifiers_matches_single_input_studies(synthetic, features):
    targets, images, notes = features
    has_text = np.arange(300) % 4 > 0
    dataset = synthetic.create_dataset(targets, images, notes, has_text=has_text)
    method, state = run_round([dataset])
    studies = {
        "image": synthetic.create_dataset(targets, images),
        "text": synthetic.create_dataset(targets, None, notes, has_text=has_text),
    }

    for name, single_input_dataset in studies.items():
        expected = fit_exact_classifier(single_input_dataset).predict_probabilities(single_input_dataset)
        np.testing.assert_allclose(
            method.build_input_classifiers(state)[name].predict_probabilities(dataset), expected, atol=1e-6
        )
        pooled_method, pooled_state = run_round([single_input_dataset])
        np.testing.assert_array_equal(
            pooled_method.build_input_classifiers(pooled_state)[name].predict_probabilities(single_input_dataset),
            expected,
        )


def test_aggregate_updates_stores_heads_without_sums(synthetic, features):
    _, state = run_round([synthetic.create_dataset(*features)])
    head_names = state.tensors.keys() - {"unseen/stretch", "unseen/shift"}  # the leave-one-out transform
    assert {name.rsplit(".", 1)[1] for name in head_names} == {"labels", "weights", "bias"}
    assert max(tensor.size for tensor in state.tensors.values()) == (60 + 12) * 3


def test_deserialize_restores_block_widths(synthetic, features):
    dataset = synthetic.create_dataset(*features, image_width=20, note_width=8, words_width=10)
    classifier = fit_exact_classifier(dataset)
    restored = deserialize_classifier("linear", dataset.study.replace(method={}), *classifier.serialize())

    columns = {name: block.columns for name, block in restored.layout.blocks.items()}
    assert columns == {"image": slice(0, 20), "note": slice(20, 28), "words": slice(28, 38)}
    np.testing.assert_array_equal(restored.predict_probabilities(dataset), classifier.predict_probabilities(dataset))
    assert restored.predict_probabilities(dataset.take(np.arange(0))).shape == (0, 3)


def test_block_projection_preserves_norm_and_feature_order(synthetic):
    dataset = synthetic.create_dataset(np.arange(50) % 2, np.eye(50), image_width=20)
    ((_, rows),) = ClosedForm(dataset.study).layout.iter_chunks(dataset)
    assert np.abs(rows).sum(axis=1).tolist() == [1] * 50
    assert set(np.diff(np.abs(rows).argmax(axis=1))) == {0, 1}
    assert set(rows.sum(axis=1)) == {-1, 1}


def test_aggregate_updates_rejects_zero_records(synthetic, features):
    with pytest.raises(DataError):
        run_round([synthetic.create_dataset(*features).take(np.arange(0))])
