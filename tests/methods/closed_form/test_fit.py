import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss

from tests.support.synthetic_features import fit_exact_classifier, generate_blobs


def split_at(dataset, split_index):
    return dataset.take(np.arange(split_index)), dataset.take(np.arange(split_index, len(dataset)))


def compute_test_loss(train, test):
    return log_loss(test.targets, fit_exact_classifier(train).predict_probabilities(test))


def test_fit_heads_converges_to_tempered_lda(synthetic, rng):
    targets = rng.choice(3, 20000, p=[0.6, 0.3, 0.1])
    images = generate_blobs(rng, targets, 6, 2)
    dataset = synthetic.create_dataset(targets, images, shrinkage=1e-6)
    actual = fit_exact_classifier(dataset).compute_logits(dataset)
    expected = LinearDiscriminantAnalysis().fit(images, targets).decision_function(images)

    temperature = np.sqrt(1 + 2**2 / 6)
    np.testing.assert_allclose(np.diff(actual) * temperature, np.diff(expected), rtol=0.01, atol=0.02)


@pytest.mark.parametrize("repeats", [1, 4])
def test_fit_heads_predicts_prior_for_uninformative_features(synthetic, rng, repeats):
    labels = rng.choice(2, 2200, p=[0.7, 0.3])
    patients = np.append(np.repeat(np.arange(200), repeats), np.arange(200, 2200))
    dataset = synthetic.create_dataset(
        labels[patients], generate_blobs(rng, labels, 400, 0)[patients], patients=patients
    )
    assert compute_test_loss(*split_at(dataset, 200 * repeats)) < -(0.7 * np.log(0.7) + 0.3 * np.log(0.3)) + 0.04


@pytest.mark.parametrize(("image", "note", "gain"), [(2, 2, 0.08), (3, 0, -0.02), (0, 3, -0.02)])
def test_fit_heads_combines_inputs_and_ignores_uninformative_input(synthetic, rng, image, note, gain):
    targets = rng.integers(3, size=2400)
    images, notes = generate_blobs(rng, targets, 150, image), generate_blobs(rng, targets, 20, note)
    single_input_losses = [
        compute_test_loss(*split_at(synthetic.create_dataset(targets, rows), 400)) for rows in (images, notes)
    ]
    assert (
        compute_test_loss(*split_at(synthetic.create_dataset(targets, images, notes), 400))
        < min(single_input_losses) - gain
    )


def test_fit_heads_does_not_double_count_duplicate_input(synthetic, rng):
    targets = rng.integers(3, size=1500)
    images = generate_blobs(rng, targets, 10, 2)
    single_input, duplicate_input = (
        synthetic.create_dataset(targets, images),
        synthetic.create_dataset(targets, images, images[:, ::-1]),
    )
    np.testing.assert_allclose(
        fit_exact_classifier(duplicate_input).predict_probabilities(duplicate_input),
        fit_exact_classifier(single_input).predict_probabilities(single_input),
        atol=0.01,
    )


def test_fit_heads_uses_image_head_of_all_records_without_note(synthetic, rng):
    targets, has_text = rng.integers(3, size=300), rng.random(300) < 0.5
    images = generate_blobs(rng, targets, 30, 2)
    image_and_text = synthetic.create_dataset(targets, images, generate_blobs(rng, targets, 8, 3), has_text=has_text)
    image_only = synthetic.create_dataset(targets, images)
    expected = fit_exact_classifier(image_only).predict_probabilities(image_only)[~has_text]
    np.testing.assert_allclose(
        fit_exact_classifier(image_and_text).predict_probabilities(image_and_text)[~has_text], expected, atol=1e-6
    )


def test_fit_heads_ignores_note_presence(synthetic, rng):
    targets = rng.integers(3, size=6000)
    has_text = rng.random(6000) < np.array([0.95, 0.15, 0])[targets]
    images, notes = generate_blobs(rng, targets, 6, 1.5), generate_blobs(rng, targets, 4, 0) + 1
    classifier = fit_exact_classifier(synthetic.create_dataset(targets, images, notes, has_text=has_text))

    with_text, without_text = (
        classifier.predict_probabilities(synthetic.create_dataset(targets, images, notes, has_text=x))
        for x in (True, False)
    )
    assert np.abs(with_text - without_text).mean() < 0.02
    np.testing.assert_allclose(with_text[:, 2], without_text[:, 2])


def test_fit_heads_ignores_constant_note(synthetic, rng):
    patients = np.append(np.repeat(np.arange(50), 3), np.arange(50, 100))  # so rounding differs between the labels
    targets = (patients >= 50).astype(int)
    images = generate_blobs(rng, targets, 6, 2)
    classifier = fit_exact_classifier(
        synthetic.create_dataset(targets, images, np.full((200, 4), 0.37), patients=patients)
    )

    other_notes = synthetic.create_dataset(targets, images, generate_blobs(rng, targets, 4, 0))
    no_notes = synthetic.create_dataset(targets, images, generate_blobs(rng, targets, 4, 0), has_text=False)
    np.testing.assert_allclose(
        classifier.predict_probabilities(other_notes), classifier.predict_probabilities(no_notes), atol=1e-6
    )


def test_fit_heads_predicts_prior_without_any_input(synthetic, rng):
    targets = np.repeat([0, 1], [75, 25])
    for has_text in (np.arange(100) % 2 == 1, False):
        dataset = synthetic.create_dataset(targets, notes=generate_blobs(rng, targets, 5, 3), has_text=has_text)
        np.testing.assert_allclose(fit_exact_classifier(dataset).predict_probabilities(dataset)[0], [0.75, 0.25])


@pytest.mark.parametrize("seed", range(40))
def test_fit_heads_gives_zero_probability_to_unseen_labels(synthetic, seed):
    rng = np.random.default_rng(seed)
    size, targets = 1 + seed % 8, rng.integers(4, size=30)
    images = generate_blobs(rng, targets, 12, 3)[rng.integers(1 + seed % 5 * 7, size=30)]  # with exact duplicates
    options = {"has_text": rng.random(30) < 0.6, "patients": rng.integers(1 + seed, size=30), "words_width": 8}
    train, test = split_at(
        synthetic.create_dataset(targets, images, generate_blobs(rng, targets, 6, 3), labels=5, **options), size
    )
    classifier = fit_exact_classifier(train)
    probabilities, is_training_label = classifier.predict_probabilities(test), np.isin(np.arange(5), train.targets)

    assert np.isfinite(classifier.compute_logits(test)).all()
    np.testing.assert_allclose(probabilities[:, is_training_label].sum(axis=1), 1)
    assert not probabilities[:, ~is_training_label].any()


@pytest.mark.parametrize("per_label", [1, 2])
def test_fit_heads_learns_from_few_records_without_overconfidence(synthetic, rng, per_label):
    targets = np.tile([0, 1, 2], 200)
    train, test = split_at(synthetic.create_dataset(targets, generate_blobs(rng, targets, 40, 8)), 3 * per_label)
    probabilities = fit_exact_classifier(train).predict_probabilities(test)
    assert (probabilities.argmax(axis=1) == test.targets).mean() > 0.9
    assert np.median(probabilities.max(axis=1)) < 0.99


@pytest.mark.parametrize("width", [1, 2, 3, 5, 40])
@pytest.mark.parametrize("frequencies", [[1] * 6, [40, 20, 5, 2, 1, 1]], ids=["even", "skewed"])
def test_fit_heads_tolerates_block_narrower_than_label_count(synthetic, rng, width, frequencies):
    targets = rng.choice(6, 3000, p=np.divide(frequencies, sum(frequencies)))
    images, binary_feature = (
        generate_blobs(rng, targets, 12, 3),
        rng.normal(size=(2, width))[rng.integers(2, size=3000)],
    )
    image_only_loss = compute_test_loss(*split_at(synthetic.create_dataset(targets, images), 900))
    for notes in (binary_feature, rng.normal(size=(3000, width))):
        assert (
            compute_test_loss(*split_at(synthetic.create_dataset(targets, images, notes), 900)) < image_only_loss + 0.05
        )
