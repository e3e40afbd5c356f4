"""What `init` takes from the data into the public study, and the order in which it stores labels."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import LabelEncoder

import wardround
from wardround import Model, PrivacyError, Study
from wardround.data.label_order import sort_labels


@pytest.fixture
def init(tiny_encoders, tmp_path):
    options = {"text": "note", "text_encoder": tiny_encoders["text_encoder"], "yes": True, "overwrite": True}
    return lambda table, **overrides: wardround.init(table, tmp_path / "study.toml", **options | overrides)


def create_table(rare_patient_count, rare_label="lymphoma"):
    """Ten patients with "flu", and some with `rare_label`. Each patient has two rows."""
    labels = ["flu"] * 10 + [rare_label] * rare_patient_count
    rows = [(f"p{index}", label, f"visit {visit}") for index, label in enumerate(labels) for visit in range(2)]
    return pd.DataFrame(rows, columns=["patient", "label", "note"])


@pytest.mark.parametrize("rare_label", ["lymphoma", "flu|lymphoma"])
def test_private_init_rejects_a_label_of_nine_patients(init, tmp_path, rare_label):
    with pytest.raises(PrivacyError, match=r"Fewer than 10 patients .* have 'lymphoma'\. .*--labels"):
        init(create_table(9, rare_label))
    assert not (tmp_path / "study.toml").exists()
    assert init(create_table(10, rare_label)).labels == ("flu", "lymphoma")


@pytest.mark.parametrize("options", [{"labels": ["lymphoma", "flu"]}, {"privacy": "masked"}])
def test_init_accepts_a_rare_label_if_listed_or_not_private(init, options):
    assert init(create_table(1), **options).labels == ("flu", "lymphoma")


def test_init_lists_every_field_taken_from_the_data(clinics, tiny_encoders, tmp_path, capsys):
    encoders = tiny_encoders | {"image_size": None}
    study = wardround.init(clinics, tmp_path / "study.toml", text=["note", "clinic"], yes=True, **encoders)
    summary = " ".join(capsys.readouterr().err.split())
    expected = ["'blue', 'green', 'red'", "Multi-label: no", f"Image size: {study.image.size}", "image and text"]
    expected += ["Note fields: 'note', 'clinic'", "patient = 'patient'", "split = 'split'", "label = 'label'"]
    assert [text for text in expected if text not in summary] == []


@pytest.mark.parametrize(
    "values", [["Cardiomegaly", "COVID-19", "atelectasis", "Ödem"], ["grade 2", "grade 10", "1"], [10, 2, -1, 0]]
)
def test_sort_labels_matches_scikit_learn(values):
    expected = tuple(map(str, LabelEncoder().fit(values).classes_))
    assert sort_labels(map(str, values), multi_label=False) == expected


def test_sort_labels_keeps_the_column_order_of_an_indicator_matrix():
    assert sort_labels(["none", "10", "2", "0"], multi_label=True) == ("0", "2", "10", "none")


def test_predict_proba_columns_match_roc_auc_score(clinics, tiny_encoders, tmp_path):
    table = pd.read_csv(clinics).replace({"label": {"blue": "Cardiomegaly", "green": "COVID-19", "red": "atelectasis"}})
    options = {"text": "note", "image_root": clinics.parent}
    results = wardround.simulate(table, tmp_path, compare=False, calibrate=False, **options, **tiny_encoders)
    model, test = Model.load(tmp_path / "model"), table[table["split"] == "test"]
    np.testing.assert_array_equal(model.classes_, np.unique(table["label"]))
    actual = roc_auc_score(test["label"], model.predict_proba(test, **options), multi_class="ovr")
    assert actual == pytest.approx(results["evaluation"]["scores"]["auroc"]["value"], abs=1e-3)


def test_study_keeps_an_explicit_label_order():
    assert Study(labels=("b", "a"), text={}).labels == ("b", "a")
