"""`init --public-data` and `simulate --public-data`, from the files to the model."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import wardround
from tests.support.datasets import CLINICS
from wardround import Model, Study
from wardround.encoders.public_basis import load_study_bases, serialize_basis
from wardround.errors import ConfigurationError, DataError, PrivacyError, ProtocolError
from wardround.models.centred import PublicDataProjection


@pytest.fixture
def init_study(clinics, tiny_encoders, tmp_path):
    def run_init(public_data, **options):
        options = {"text": "note", "yes": True, **tiny_encoders} | options
        return wardround.init(clinics, tmp_path / "study.toml", public_data=public_data, **options)

    return run_init


def test_study_file_carries_basis_to_model(consortium, public_table):
    group = consortium("private", CLINICS[:3], public_data=public_table)
    group.run_all_rounds()
    model, study = Model.load(group.directory / "model"), Study.load(group.study)

    assert model.study.protocol_fingerprint == study.protocol_fingerprint
    assert study.replace(public_data={}).protocol_fingerprint != study.protocol_fingerprint
    for name, basis in load_study_bases(study).items():
        projection = model.classifier.projections[name]
        assert isinstance(projection, PublicDataProjection)
        np.testing.assert_array_equal(projection.projection, basis["axes"][:, :96] / basis["spread"][:, None])
    adapted, _ = wardround.adapt(model, group.tables["ash"], home=group.homes / "ash")
    assert np.mean(adapted.predict(group.tables["ash"]) == group.tables["ash"]["label"]) > 0.7
    assert wardround.inspect(group.study)["public_data"].keys() == {"image", "text"}
    assert np.mean(model.predict(group.table) == group.table["label"]) > 0.7
    assert group.get_epsilon_spent("ash") == pytest.approx(4, abs=1e-6)


def test_changed_basis_is_rejected(consortium, public_table):
    group = consortium("private", CLINICS[:3], public_data=public_table)
    study, text = Study.load(group.study), group.study.read_text("utf-8")
    tensors, original = load_study_bases(study)["image"], study.public_data["image"]
    changed = serialize_basis(tensors | {"mean": tensors["mean"] + 1}, original.records, original.weights)

    group.study.write_text(text.replace(original.tensors, changed.tensors), "utf-8")
    with pytest.raises(ConfigurationError, match="does not match `sha256`"):
        group.contribute("ash")
    text = text.replace(original.tensors, changed.tensors).replace(original.sha256, changed.sha256)
    group.study.write_text(text, "utf-8", newline="\r\n")
    with pytest.raises(ProtocolError, match="edited since"):
        group.contribute("ash")
    with pytest.raises(ConfigurationError, match="another encoder"):
        wardround.check(group.table, study.replace(public_data={"image": study.public_data["text"]}))


@pytest.mark.parametrize(("form", "input_name"), [("directory", "image"), ("image", "image"), ("note", "text")])
def test_init_fits_only_inputs_that_public_data_has(init_study, public_table, form, input_name, tmp_path):
    data = public_table.parent / "images" if form == "directory" else read_table(public_table)[[form]]
    study = init_study(data)
    assert list(study.public_data) == [input_name]
    assert Study.load(tmp_path / "study.toml") == study


def read_table(path):
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    return table.assign(image=[str(path.parent / image) for image in table["image"]])


def test_init_requires_confirmation_of_public_data(init_study, public_table, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\nn\n"))
    with pytest.raises(PrivacyError, match="Not approved"):
        init_study(public_table, yes=False)
    assert not (tmp_path / "study.toml").exists()
    monkeypatch.setattr("sys.stdin", io.StringIO("y\ny\n"))
    assert init_study(public_table, yes=False).public_data


def test_init_rejects_converted_copy_of_held_out_image(init_study, public_table, clinics, tmp_path):
    public = read_table(public_table)
    Image.open(read_table(clinics).query("split == 'test'")["image"].iloc[0]).save(tmp_path / "copy.bmp")
    public.loc[5, "image"] = str(tmp_path / "copy.bmp")
    with pytest.raises(PrivacyError, match="shares images"):
        init_study(public)
    assert not (tmp_path / "study.toml").exists()


def test_init_rejects_shared_note_without_images(init_study, public_table, clinics):
    public = read_table(public_table)[["note"]]
    public.loc[5, "note"] = max(read_table(clinics)["note"]).upper()
    with pytest.raises(PrivacyError, match="shares notes"):
        init_study(public)


def test_init_rejects_unusable_public_data(init_study, public_table):
    public = read_table(public_table)
    with pytest.raises(DataError, match="60 distinct values"):
        init_study(pd.concat([public[:60]] * 2))
    with pytest.raises(DataError, match="The public data"):
        init_study(public.replace({public["image"][3]: "missing.png"}))
    for options in {"privacy": "masked"}, {"method": "refine"}:
        with pytest.raises(ConfigurationError, match="--public-data"):
            init_study(public, **options)


def test_simulate_uses_public_data(clinics, public_table, tiny_encoders, tmp_path, home):
    options = {"privacy": "private", "sites": 3, "compare": False, "text": "note", **tiny_encoders}
    wardround.simulate(clinics, tmp_path / "out", public_data=public_table, **options)
    assert isinstance(Model.load(tmp_path / "out" / "model").classifier.projections["image"], PublicDataProjection)
    results = (tmp_path / "out" / "results.json").read_text("utf-8")
    assert "--public-data PUBLIC_DATA" in results
    assert str(public_table) not in results
    with pytest.raises(PrivacyError, match="shares images"):
        wardround.simulate(clinics, public_data=clinics, **options)
