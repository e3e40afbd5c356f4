import numpy as np
import pytest
import torch
from transformers import DistilBertConfig, DistilBertModel, ViTConfig, ViTModel

from tests.support.neural_networks import build_test_method, read_site_datasets
from tests.support.resnets import write_resnet
from wardround.encoders.device import DeviceConfig
from wardround.errors import ConfigurationError, FileFormatError
from wardround.methods.protocol import Site
from wardround.methods.training import Trainer
from wardround.models.classifier import deserialize_classifier
from wardround.models.neural.classifiers import NetworkClassifier
from wardround.models.neural.fusion import FUSION_RULES, build_mlp_head
from wardround.models.neural.omnimed import OmniMedConfig
from wardround.study import ImageSpec, Study, TextSpec

FUSION_AND_HEAD = {
    "concat": 592_901,
    "dual-projection": 329_733,
    "gated": 361_989,
    "attention": 493_829,
    "attention-384": 961_925,
    "decoder-a": 1_021_445,
    "decoder-b": 1_812_741,
    "token-encoder": 1_284_869,
}


def count_parameters(parameters):
    return sum(parameter.numel() for parameter in parameters)


@pytest.mark.parametrize(("fusion", "parameters"), [("concat", 153_935_621), ("attention-384", 154_304_645)])
def test_full_network_has_published_parameter_count(monkeypatch, fusion, parameters):
    def build_published_architecture(spec, _weights):
        return ViTModel(ViTConfig()) if isinstance(spec, ImageSpec) else DistilBertModel(DistilBertConfig())

    monkeypatch.setattr("wardround.models.neural.branches._load_template", build_published_architecture)
    monkeypatch.setattr("wardround.models.neural.branches.compute_weights_digest", lambda spec: "")
    monkeypatch.setattr("wardround.encoders.pretrained.PretrainedEncoder.get_feature_width", lambda *_: 768)
    study = Study(labels=tuple("abcde"), image=ImageSpec(), text=TextSpec())
    with torch.device("meta"):
        network = OmniMedConfig(tuning="full", fusion=fusion).create_module(study)
    assert count_parameters(network.get_trainable_parameters().values()) == parameters


@pytest.mark.parametrize("rule", FUSION_RULES)
def test_fusion_rule_parameter_count_and_input_dependence(rule):
    fusion, rng = FUSION_RULES[rule]().eval(), torch.Generator().manual_seed(0)
    text, image = torch.randn(2, 3, 256, generator=rng), torch.randn(2, 3, 512, generator=rng)
    fused = fusion(text[0], image[0])

    assert (
        count_parameters(fusion.parameters()) + count_parameters(build_mlp_head(fusion.width, 5).parameters())
        == FUSION_AND_HEAD[rule]
    )
    assert fused.shape == (3, fusion.width)
    torch.testing.assert_close(fusion(text[0, :1], image[0, :1]), fused[:1])
    assert not torch.allclose(fusion(text[0], image[1]), fused, atol=1e-5)
    assert torch.allclose(fusion(text[1], image[0]), fused, atol=1e-5) == (rule == "attention-384")


@pytest.mark.parametrize("tuning", ["frozen", "lora", "full"])
@pytest.mark.parametrize("modalities", [("image",), ("text",), ("image", "text")])
def test_get_weights_returns_exactly_the_trained_tensors(clinics, tiny_encoders, tuning, modalities):
    method = build_test_method(tiny_encoders, modalities=modalities, tuning=tuning, local_epochs=2)
    dataset = read_site_datasets(clinics, method, ash=24)["ash"]
    network = method.settings.build_network(method.study)
    initial_weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    Trainer(network, Site("ash", dataset), method.settings).run_epochs()
    changed_names = {
        name for name, tensor in network.state_dict().items() if not torch.equal(tensor, initial_weights[name])
    }
    saved_names = network.get_weights().keys()
    in_encoders = [name for name in saved_names if name.startswith("branches.")]
    saved = NetworkClassifier(method.study, method.settings, network.get_weights()).serialize()

    assert changed_names == {name for name in saved_names if "pooler" not in name}
    assert bool(in_encoders) == (tuning != "frozen")
    assert tuning == "full" or all("lora_" in name for name in in_encoders)
    restored = deserialize_classifier("network", method.study, *saved)
    np.testing.assert_array_equal(restored.predict_probabilities(dataset), network.predict_probabilities(dataset))


def test_predict_probabilities_is_independent_of_batching(clinics, tiny_encoders):
    method = build_test_method(tiny_encoders, tuning="full", mixed_precision=False)
    dataset, network = read_site_datasets(clinics, method, ash=40)["ash"], method.settings.build_network(method.study)
    unbatched = [network.predict_probabilities(dataset.take(np.array([index])))[0] for index in range(len(dataset))]
    assert 0 < dataset.get_presence("text").sum() < len(dataset)
    np.testing.assert_allclose(network.predict_probabilities(dataset), unbatched, atol=1e-6)
    assert network.predict_probabilities(dataset.take(np.arange(0))).shape == (0, 3)


@pytest.mark.parametrize("mixed_precision", [True, False])
def test_mixed_precision_selects_bfloat16(clinics, tiny_encoders, monkeypatch, mixed_precision):
    monkeypatch.setattr(
        "wardround.models.neural.branches.get_device_config", lambda: DeviceConfig(torch.device("cpu"), torch.bfloat16)
    )
    method = build_test_method(tiny_encoders, tuning="full", mixed_precision=mixed_precision, local_epochs=1)
    network, output_dtypes = method.settings.build_network(method.study), set()
    for layer in network.branches.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _layer, _inputs, output: output_dtypes.add(output.dtype))
    Trainer(network, Site("ash", read_site_datasets(clinics, method, ash=8)["ash"]), method.settings).run_epochs()
    assert output_dtypes == {torch.bfloat16 if mixed_precision else torch.float32}
    assert {tensor.dtype.name for tensor in network.get_weights().values()} == {"float32"}


def test_lora_adapts_convolutional_encoder(tiny_encoders, tmp_path):
    method = build_test_method(
        tiny_encoders | {"image_encoder": write_resnet(tmp_path, (4, 8))}, modalities=["image"], tuning="lora"
    )
    trained = [
        name
        for name in method.settings.build_network(method.study).get_trainable_parameters()
        if name.startswith("branches.")
    ]
    assert trained
    assert all("convolution.lora_" in name for name in trained)


def test_build_network_depends_only_on_seed_and_restores_rng(tiny_encoders):
    def get_initial_weights(seed, **settings):
        method = build_test_method(tiny_encoders, seed=seed, tuning="full", **settings)
        return method.settings.build_network(method.study).get_weights()

    def find_differing_modules(left, right):
        return {name.split(".")[0] for name in left if not np.array_equal(left[name], right[name])}

    generator = torch.get_rng_state()
    first = get_initial_weights(0)
    assert torch.equal(generator, torch.get_rng_state())
    torch.rand(1)
    assert find_differing_modules(first, get_initial_weights(0)) == set()
    assert find_differing_modules(first, get_initial_weights(1)) == {"projections", "fusion", "head"}
    assert "branches" in find_differing_modules(first, get_initial_weights(0, start="random"))
    assert (
        find_differing_modules(get_initial_weights(0, start="random"), get_initial_weights(0, start="random")) == set()
    )


def test_build_method_rejects_random_start_with_frozen_encoders(tiny_encoders):
    with pytest.raises(ConfigurationError, match='needs tuning = "full"'):
        build_test_method(tiny_encoders, start="random")


@pytest.mark.parametrize("fusion", ["gated", "dual-projection"])
def test_load_weights_rejects_other_architecture(tiny_encoders, fusion):
    method = build_test_method(tiny_encoders)
    with pytest.raises(FileFormatError):
        method.settings.build_network(
            method.study, OmniMedConfig(fusion=fusion).build_network(method.study).get_weights()
        )
