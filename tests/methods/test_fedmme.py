import numpy as np
import pytest
import torch

import wardround
from tests.support.datasets import read_dataset
from wardround import Study
from wardround.data.images import load_image
from wardround.errors import ConfigurationError
from wardround.methods.protocol import ServerState, Site
from wardround.methods.registry import build_method, get_method_defaults
from wardround.methods.sgd import decay_learning_rate
from wardround.models.neural.augmentation import crop_and_jitter, roll_randomly, shift_and_flip
from wardround.models.neural.classifiers import compute_class_aware_vote, compute_label_shares
from wardround.models.neural.network import FeatureBatch, fork_seeded_rng
from wardround.transports.in_process import run_federation

SMALL_RESNET = {"stem": "small", "channels": 2, "local_epochs": 1, "batch_size": 8}


@pytest.fixture
def create_method(tiny_encoders):
    def build(name="fedmme", text=True, **settings):
        return build_method(
            Study(
                labels=("blue", "green", "red"),
                image={"encoder": tiny_encoders["image_encoder"], "size": 16},
                text={"encoder": tiny_encoders["text_encoder"]} if text else None,
                method={"name": name, **settings},
                privacy={"level": "open"},
            )
        )

    return build


@pytest.fixture
def dataset(create_method, clinics):
    return read_dataset(clinics, create_method().study).take(np.arange(60))


def test_small_stem_builds_cifar_resnet_18(create_method):
    method = create_method("fedensemble", text=False, recipe="fedmme", stem="small")
    network = method.settings.build_network(method.study)
    # The ten-class CIFAR ResNet-18 has 11,173,962 parameters.
    assert sum(tensor.numel() for tensor in network.get_trainable_parameters().values()) == 11_173_962 - 7 * 513
    assert network.image_branch(pixel_values=torch.zeros(2, 3, 32, 32)).shape == (2, 512, 4, 4)


def test_classify_images_matches_predict_probabilities(create_method, dataset):
    method, subset = (
        create_method("fedensemble", text=False, recipe="fedmme", **SMALL_RESNET),
        dataset.take(np.arange(4)),
    )
    network = method.settings.build_network(method.study).eval()
    images = (
        torch.tensor(np.stack([load_image(path, 16) for path in subset.raw_records.images])).permute(0, 3, 1, 2) / 255
    )
    actual = network.classify_images(network.image_branch.normalize_images(images)).softmax(dim=1).detach()
    np.testing.assert_allclose(actual, network.predict_probabilities(subset), atol=1e-5)


def test_fedmme_defaults_match_paper(create_method):
    method = create_method()
    network = method.settings.build_network(method.study)
    optimizer = method.settings.create_optimizer(network.parameters())
    assert isinstance(optimizer, torch.optim.SGD)
    assert (optimizer.defaults["lr"], method.settings.batch_size, method.settings.local_epochs) == (1e-3, 128, 100)
    assert (network.reduction.out_features, network.head.in_features) == (128, 16 + 128)
    assert not [name for name in network.get_trainable_parameters() if name.startswith("branches.text")]
    assert [decay_learning_rate(1, epoch, 100) for epoch in (0, 49, 50, 74, 75)] == pytest.approx(
        [1, 1, 0.1, 0.1, 0.01]
    )


def test_forward_ignores_text_features_without_note(create_method):
    method = create_method(tuning="frozen")
    network, image = method.settings.build_network(method.study), torch.ones(2, 16)
    first, second = (
        network(FeatureBatch({"image": image, "text": torch.full((2, 16), value)}, torch.tensor([True, False])))
        for value in (1.0, -1.0)
    )
    assert not torch.allclose(first[0], second[0])
    assert torch.equal(first[1], second[1])


def test_run_epochs_restores_best_validation_epoch(create_method, dataset, monkeypatch):
    method = create_method(**SMALL_RESNET | {"local_epochs": 4})
    trainer = method.create_trainer(method.settings.build_network(method.study), ServerState(), Site("ash", dataset))
    assert len(trainer.validation) + len(trainer.site.dataset) == 60 and 4 <= len(trainer.validation) <= 8
    assert not set(trainer.validation.raw_records.patients) & set(trainer.site.dataset.raw_records.patients)
    true_indicators, recorded = np.eye(3)[trainer.validation.targets], []

    def predict_correctly_in_second_epoch(_):
        recorded.append(trainer.network.get_weights()["head.weight"])
        return true_indicators if len(recorded) == 2 else -true_indicators

    monkeypatch.setattr(trainer.network, "predict_probabilities", predict_correctly_in_second_epoch)
    trainer.run_epochs()
    assert [np.array_equal(trainer.network.get_weights()["head.weight"], item) for item in recorded] == [0, 1, 0, 0]


@pytest.mark.parametrize("own_start", [False, True])
@pytest.mark.slow
def test_one_shot_fedavg_equals_weighted_mean_of_ensemble_members(create_method, dataset, own_start):
    sites = {"ash": dataset.take(np.arange(10)), "elm": dataset.take(np.arange(10, 40))}
    settings = SMALL_RESNET | {"recipe": "fedmme", "own_start": own_start, "text": False}
    mean, vote = (
        run_federation(create_method(n, **settings), sites).model.classifier for n in ("fedavg", "fedensemble")
    )
    ash_weights, elm_weights = (member["head.weight"] for member in vote.members)
    np.testing.assert_allclose(mean.weights["head.weight"], 0.25 * ash_weights + 0.75 * elm_weights, atol=1e-5)
    assert (np.abs(ash_weights - elm_weights).max() > 0.1) == own_start


def test_get_method_defaults_selects_resnet_without_text_for_recipe():
    baseline = get_method_defaults("fedavg", {"recipe": "fedmme"})
    assert (baseline.image_encoder, baseline.text) == ("microsoft/resnet-18", "never")
    assert get_method_defaults("fedmme", {"recipe": "fedmme"}).text == "always"


def test_compute_class_aware_vote_matches_known_values():
    shares = compute_label_shares(np.array([[3, 0, 0], [1, 2, 0]]))
    probabilities = np.array([[[0.2, 0.7, 0.1]], [[0.6, 0.1, 0.3]]])
    np.testing.assert_allclose(compute_class_aware_vote(probabilities, shares), [[0.3 / 0.4, 0.1 / 0.4, 0]], atol=1e-12)


@pytest.mark.slow
def test_class_aware_vote_recalls_label_of_single_site(create_method, clinics, tmp_path):
    settings = {"tuning": "frozen", "local_epochs": 20, "batch_size": 16, "learning_rate": 0.02, "keep_best": False}
    dataset = read_dataset(clinics, create_method().study)
    training, test = dataset.take(~dataset.raw_records.held_out), dataset.take(dataset.raw_records.held_out)
    site_indices = np.arange(len(training)) % 3
    sites = {f"site-{n}": training.take((site_indices == n) & ((training.targets < 2) | (n == 0))) for n in range(3)}
    recall = {}
    for vote in ("equal", "class-aware"):
        run_federation(create_method(vote=vote, **settings), sites).model.save(tmp_path / vote)
        recall[vote] = (
            wardround.Model.load(tmp_path / vote).compute_probabilities(test).argmax(1)[test.targets == 2] == 2
        ).mean()
    assert recall["equal"] < 0.5 < recall["class-aware"]


def test_augmentation_applies_only_in_training_mode(create_method, dataset):
    method = create_method(**SMALL_RESNET, augment=True, rotation=50)
    network = method.settings.build_network(method.study)
    np.testing.assert_array_equal(network.predict_probabilities(dataset), network.predict_probabilities(dataset))
    inputs = network.train().create_loader(dataset)(np.arange(4))
    with fork_seeded_rng(0):
        assert not torch.allclose(*(network.encode(inputs).features["image"] for _ in range(2)))
        grey = crop_and_jitter(torch.full((50, 3, 16, 16), 0.5), 0, torch.tensor(-0.5))[..., 2:-2, 2:-2]
    assert 0.35 <= grey.min() < 0.4 and 0.6 < grey.max() <= 0.66


def test_shift_and_flip_gives_each_image_its_own_crop():
    image = torch.arange(1.0, 49).view(1, 3, 4, 4)
    padded = torch.nn.functional.pad(image, [1] * 4)
    crops = [padded[..., top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    with fork_seeded_rng(0):
        actual = shift_and_flip(image.expand(300, -1, -1, -1), 1)
    assert torch.equal(actual.unique(dim=0), torch.cat(crops + [crop.flip(3) for crop in crops]).unique(dim=0))


def test_roll_randomly_matches_torch_roll():
    image = torch.arange(75.0).view(1, 3, 5, 5)
    expected = torch.cat(
        [image.roll((row_shift, column_shift), dims=(2, 3)) for row_shift in (-1, 0, 1) for column_shift in (-1, 0, 1)]
    )
    with fork_seeded_rng(0):
        actual = torch.cat([roll_randomly(image, 1) for _ in range(100)])
    assert torch.equal(actual.unique(dim=0), expected.unique(dim=0))


@pytest.mark.parametrize(("study_format", "variance_times_fan_in", "max_tokens"), [(1, 2, 128), (2, 1 / 3, 512)])
def test_study_format_selects_initialisation_and_token_limit(
    create_method, study_format, variance_times_fan_in, max_tokens
):
    fedmme = create_method(stem="small", channels=8)
    network = fedmme.settings.build_network(fedmme.study.replace(format=study_format))
    weight = network.image_branch.encoder.encoder.stages[3].layers[1].layer[0].convolution.weight
    assert weight.var().item() * weight[0].numel() == pytest.approx(variance_times_fan_in, rel=0.05)
    assert network.branches["text"].pooling.max_tokens == max_tokens


@pytest.mark.parametrize(
    "settings", [{"channels": 8}, {"stem": "small", "tuning": "lora"}, {"rotation": 5}, {"vote": "loudest"}]
)
def test_build_method_rejects_ineffective_setting(create_method, settings):
    with pytest.raises(ConfigurationError, match=next(iter(settings))):
        create_method(**settings)
