"""`FederatedEvaluation`: its sensitivities, out-of-distribution detection, and models of other methods."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import wardround
from tests.support.datasets import read_dataset
from tests.support.noise import capture_releases
from wardround.encoders.dataset import EncodedDataset
from wardround.federation.evaluation import FederatedEvaluation
from wardround.methods.protocol import ServerState, Site
from wardround.synthetic.xrays import draw_xray
from wardround.transports.in_process import simulate_evaluation


def simulate_model(table, directory, **options):
    wardround.simulate(table, directory, site="clinic", compare=False, **options)
    model = replace(wardround.Model.load(directory / "model"), shareable=True, simulated=False)
    return model, read_dataset(table, model.study)


def calibrate_model(model, dataset):
    return simulate_evaluation(model, {f"site {k}": dataset.take(dataset.patients % 3 == k) for k in range(3)})[0]


@pytest.fixture(scope="module")
def private_model(clinics, tiny_encoders, tmp_path_factory):
    return simulate_model(clinics, tmp_path_factory.mktemp("private"), privacy="private", text="note", **tiny_encoders)


def test_compute_update_respects_sensitivities_and_budget(private_model):
    model, dataset = private_model
    patients = np.where(np.arange(len(dataset)) < 40, "one patient with every label", dataset.raw_records.patients)
    dataset, method = (
        EncodedDataset(replace(dataset.raw_records, patients=patients), model.study),
        FederatedEvaluation(model.study, model),
    )
    all_releases = capture_releases(method.compute_update, ServerState(), Site("all", dataset))
    assert sum(share for _, _, share in all_releases.values()) == pytest.approx(1)
    for patient in range(12):
        other_releases = capture_releases(
            method.compute_update, ServerState(), Site("all", dataset.take(dataset.patients != patient))
        )
        for name, (sums, bound, _) in all_releases.items():
            assert 0 < np.linalg.norm(sums - other_releases[name][0]) <= bound * (1 + 1e-6), name


@pytest.mark.network
@pytest.mark.slow
def test_ood_detector_flags_x_rays_and_stores_only_the_mean(clinics, tmp_path):
    model, dataset = simulate_model(clinics, tmp_path / "run", image_size=56)
    calibrated_model = calibrate_model(model, dataset.take(dataset.raw_records.held_out))
    (tmp_path / "x-rays").mkdir()
    for seed in range(10):
        pixels = draw_xray("Normal", np.random.default_rng(seed))[0]
        Image.fromarray(pixels).save(tmp_path / "x-rays" / f"{seed}.png")
    calibrated_model.save(tmp_path / "model")
    assert wardround.predict(tmp_path / "model", tmp_path / "x-rays")["unfamiliar_image"].all()
    assert calibrated_model.is_unfamiliar(clinics)[~dataset.raw_records.held_out].mean() <= 0.05

    first, second = (
        item.serialize().tensors
        for item in (calibrated_model, calibrate_model(model, dataset.take(~dataset.raw_records.held_out)))
    )
    assert {name: item.shape for name, item in first.items() if (item != second[name]).any()} == {
        "calibration/centre": (64,)
    }
    assert calibrate_model(model, dataset.take(np.arange(10))).calibration.ood_detector is None


def test_evaluation_calibrates_network_and_composes(clinics, tiny_encoders, tmp_path):
    settings = {"rounds": 1, "local_epochs": 2, "fusion": "dual-projection"}
    model, dataset = simulate_model(
        clinics, tmp_path, methods="fedavg", settings=settings, text="note", **tiny_encoders
    )
    first_calibration = calibrate_model(model, dataset)
    second_calibration = calibrate_model(first_calibration, dataset)
    assert first_calibration.temperature != 1
    assert (
        second_calibration.evaluation["scores"]["calibration_error"]["value"]
        < first_calibration.evaluation["scores"]["calibration_error"]["value"]
    )
    assert second_calibration.temperature == pytest.approx(first_calibration.temperature, rel=0.3)
    for predictions in (
        first_calibration.compute_predictions(dataset),
        second_calibration.compute_predictions(dataset),
    ):
        assert predictions.sets[dataset.indicators].mean() == pytest.approx(0.91, abs=0.02)
        assert predictions.unfamiliar.mean() < 0.1
    assert len({model.checksum, first_calibration.checksum, second_calibration.checksum}) == 3
    assert first_calibration.with_local_classifier(first_calibration.classifier).calibration is None


def test_combine_memory_is_constant_in_sites(consortium):
    parties, peak_bytes = consortium("open"), []
    model, files = parties.run_all_rounds(), [parties.directory / f"{number}.counts" for number in range(20)]
    for file in files:
        wardround.evaluate(model, parties.tables["ash"], study=parties.study, name=file.stem, out=file, yes=True)
    for sites in (3, 20):
        tracemalloc.start()
        parties.combine(files[:sites], f"of {sites}")
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < peak_bytes[0] + 4 * files[0].stat().st_size


@pytest.mark.parametrize("probability", [np.nan, np.inf, 1e9, -1.0, 0.0])
def test_compute_update_respects_sensitivities_for_any_model_output(private_model, monkeypatch, probability):
    model, dataset = private_model
    target, predict = dataset.raw_records.patients[0], type(model.classifier).predict_probabilities

    def predict_targeted(self, subset):
        return np.where((subset.raw_records.patients == target)[:, None], probability, predict(self, subset))

    monkeypatch.setattr(type(model.classifier), "predict_probabilities", predict_targeted)
    method, other_patients = (
        FederatedEvaluation(model.study, model),
        dataset.take(dataset.raw_records.patients != target),
    )
    with_patient, without_patient = (
        capture_releases(method.compute_update, ServerState(), Site("all", subset))
        for subset in (dataset, other_patients)
    )
    for name, (sums, bound, _) in with_patient.items():
        assert np.linalg.norm(sums - without_patient[name][0]) <= bound * (1 + 1e-6), name
