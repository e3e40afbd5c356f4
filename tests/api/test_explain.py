from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import wardround
from tests.support.datasets import LABELS, WORDS
from tests.support.resnets import write_resnet
from tests.support.servers import mock_server
from wardround import ConfigurationError, Model
from wardround.cli import main
from wardround.storage import get_cache_directory
from wardround.synthetic.hospitals import write_dataset_a
from wardround.synthetic.xrays import draw_xray

FAST_SETTINGS = {"local_epochs": 1, "batch_size": 64}


@pytest.fixture(scope="module")
def train(clinics, tiny_encoders, tmp_path_factory):
    def train(data=clinics, **options):
        output_directory = tmp_path_factory.mktemp("run")
        options = {"image_root": clinics.parent, "sites": 3, "compare": False} | tiny_encoders | options
        options |= {} if {"text", "reports"} & set(options) else {"text_encoder": None}
        wardround.simulate(data, output_directory, **options)
        return Model.load(output_directory / "model")

    return train


@pytest.fixture(scope="module")
def model(train):
    return train(text="note")


@pytest.fixture
def table(clinics):
    table = pd.read_csv(clinics, dtype=str, keep_default_na=False)
    return table.assign(image=[str(clinics.parent / image) for image in table["image"]])


def find_peak(heat_map):
    return np.unravel_index(heat_map.argmax(), heat_map.shape)


@pytest.mark.slow
@pytest.mark.network
def test_heat_map_peak_hits_a_synthetic_finding_more_often_than_chance(tmp_path):
    """The baseline is another patient's peak, so a constant heat map fails."""
    reference_data = write_dataset_a(tmp_path / "past", per_class=30, seed=3, size=112)
    wardround.simulate(reference_data, tmp_path / "run", image_size=112, compare=False, calibrate=False)
    rng = np.random.default_rng(4)
    xrays = [draw_xray("Pneumonia", rng, 112) for _ in range(20)]
    np.savez(tmp_path / "new.npz", test_images=[xray.image for xray in xrays], test_labels=np.zeros(20, int))
    result = wardround.explain(
        tmp_path / "run/model", tmp_path / "new.npz", rows=range(1, 21), why="pneumonia", past=reference_data
    )
    hits = np.array(
        [[xray.finding[find_peak(explanation.heat["Pneumonia"])] for xray in xrays] for explanation in result]
    )
    assert hits.diagonal().mean() >= 0.75
    assert hits.diagonal().mean() > 2.5 * hits[~np.eye(20, dtype=bool)].mean()


@pytest.mark.parametrize("encoder", ["transformer", "convolutional", "tuned"])
def test_heat_map_locates_a_red_corner(train, table, tmp_path, encoder):
    fine_tuning_settings = {
        "rounds": 2,
        "local_epochs": 2,
        "learning_rate": 3e-3,
        "tuning": "full",
        "fusion": "dual-projection",
    }
    options = {
        "transformer": {},
        "convolutional": {"image_encoder": str(write_resnet(tmp_path / "resnet"))},
        "tuned": {"methods": "fedavg", "settings": fine_tuning_settings},
    }
    pixels = np.full((32, 32, 3), 125, np.uint8)
    pixels[24:, :8] = (190, 95, 95)
    Image.fromarray(pixels).save(tmp_path / "corner.png")
    [result] = wardround.explain(train(**options[encoder]), tmp_path / "corner.png", why="red", past=table, similar=0)
    peak_row, peak_column = find_peak(result.heat["red"])
    assert result.heat["red"].shape == (32, 32)
    assert peak_row >= 22
    assert peak_column < 10


def test_word_weight_equals_the_logit_change_without_the_word(train, table):
    model = train(text="note", calibrate=False)
    rows = table.iloc[[0, 0]].assign(note=["seen Rose today with rose", "seen today with"])
    [result] = wardround.explain(model, rows.head(1), why="red", similar=0)
    red = model.predict_proba(rows)[:, LABELS.index("red")]
    assert result.words["red"][0] == ("rose", pytest.approx(-np.diff(np.log(red / (1 - red)))[0], abs=0.05))
    assert result.words["red"][0][1] > 0
    assert list(result.without_note.values()) == pytest.approx(model.predict_proba(rows, text="")[0])


def test_word_weights_find_the_predictive_word_in_a_long_note(train, table):
    rng = np.random.default_rng(0)
    filler = [f"{n}" for n in range(300)]
    notes = [" ".join(rng.permutation([*rng.choice(filler, 12), WORDS[label][0]])) for label in table["label"]]
    model = train(table.assign(note=notes).drop(columns="image"), text="note", image_size=None, image_encoder=None)
    note = " ".join([*filler[:100], "rose", *filler[100:150]])
    [result] = wardround.explain(model, pd.DataFrame({"note": [note]}), why="red")
    assert len(result.words["red"]) < 100
    assert "rose" in [word for word, _ in result.words["red"][:3]]
    assert not result.heat


def test_similar_cases_share_the_label_and_exclude_the_patient(model, table):
    """Patient p0 has two images, and the first is duplicated under another id."""
    table = pd.concat([table, table.iloc[[0, 20]].assign(patient="alias")], ignore_index=True)
    result = wardround.explain(model, table, rows=range(1, 13), similar=50)
    assert len(result[0].similar) == len({case.patient for case, _ in result[0].similar}) == 50
    assert not {"p0", "alias"} & {case.patient for case, _ in result[0].similar}
    assert all(case.patient != explanation.record.patient for explanation in result for case, _ in explanation.similar)
    assert (
        np.mean(
            [case.label == explanation.record.label for explanation in result for case, _ in explanation.similar[:4]]
        )
        > 0.8
    )

    [new_result] = wardround.explain(
        model, table.iloc[[1]].drop(columns=["label", "split"]), past=table.drop(1), similar=400
    )
    assert {case.patient for case, _ in new_result.similar} == set(table["patient"]) - {"p0"}


@pytest.mark.parametrize(
    "options",
    [
        {"privacy": "private", "epsilon": 8},
        {"methods": "refine", "settings": {"rounds": 3}},
        {"methods": "refine", "settings": {"rounds": 6}, "privacy": "private", "epsilon": 8},
        {"methods": "fedensemble", "settings": FAST_SETTINGS},
        {"methods": "pfin", "settings": FAST_SETTINGS | {"rounds": 1}},
        {"methods": "fedmme", "settings": FAST_SETTINGS | {"tuning": "full", "keep_best": False}},
    ],
    ids=lambda options: options.get("methods", "private"),
)
@pytest.mark.slow
def test_explain_supports_every_method(train, table, options):
    model, row = train(text="note", **options), table[table["note"] != ""].head(1)
    [result] = wardround.explain(model, row)
    [label] = result.explained
    assert label == model.predict(row)[0]
    assert 0 < np.abs(result.heat[label]).max() < np.inf
    assert {word for word, weight in result.words[label] if weight} == set(row["note"].item().split())


def test_explain_attributes_words_per_label_in_a_multi_label_study(train, table):
    table["label"] += np.where(table["note"].str.contains("pain"), "|sore", "")
    row = table[table["label"] == "red|sore"].head(1).assign(note="seen pain rose")
    [result] = wardround.explain(train(table, text="note"), row)
    assert set(result.predicted) == set(result.heat) == {"red", "sore"}
    assert (result.words["red"][0][0], result.words["sore"][0][0]) == ("rose", "pain")


@pytest.mark.network
def test_explain_marks_generated_text_and_does_not_regenerate_it(train, table, tmp_path, monkeypatch):
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "cache"))
    table = table.head(60).drop(columns="note")
    with mock_server() as server:
        monkeypatch.setenv("WARDROUND_REPORT_SERVER", server.url)
        model = train(table, reports="seer", prompt="Name the tint.")
        [result] = wardround.explain(model, table, tmp_path / "why.html", rows=2)
        assert len(server.requests) == 60
    assert result.words
    assert "seer generated this text" in (tmp_path / "why.html").read_text()


def test_explain_does_not_cache_perturbed_inputs(model, table):
    model.predict(table)
    initial_cache_files = {path: path.read_bytes() for path in get_cache_directory().rglob("*") if path.is_file()}
    wardround.explain(model, table)
    assert {
        path: path.read_bytes() for path in get_cache_directory().rglob("*") if path.is_file()
    } == initial_cache_files


def test_explain_default_rows_ignore_the_study_hold_out(model, table):
    model = replace(model, study=model.study.replace(hold_out=0.2))
    result = wardround.explain(model, table.drop(columns="split").head(30), similar=0)
    assert [explanation.record.row for explanation in result] == list(range(1, 9))


def test_explain_keeps_row_numbers_with_skip_bad_rows(model, table, tmp_path):
    (tmp_path / "cut.png").write_bytes(b"not an image")
    table.loc[[3, 4], "image"] = [str(tmp_path / "gone.png"), str(tmp_path / "cut.png")]
    [result] = wardround.explain(model, table, rows=10, similar=400, skip_bad_rows=True)
    assert result.record.patient == table["patient"][9]
    assert not {4, 5} & {case.row for case, _ in result.similar}


def test_explain_command_writes_an_escaped_owner_only_page(model, table, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("model")
    table.assign(note=table["note"] + " <script>x</script>").to_csv("records.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["explain", "model", "records.csv"])
    page = (tmp_path / "explanation.html").read_text()
    assert all(f"Row {row + 2}:" in page for row in table.index[table["split"] == "test"][:8])
    assert "holds patient data" in page
    assert "holds patient data" in capsys.readouterr().out
    assert "<script" not in page
    assert (tmp_path / "explanation.html").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 0}, "no record in row '0'. Its records are in rows 1 to"),
        ({"rows": range(2, 10**9)}, "over the limit"),
        ({"why": "mauve"}, "no label 'mauve'"),
        ({"similar": -1}, "--similar 0"),
    ],
)
def test_explain_rejects_an_invalid_option_and_writes_nothing(model, table, tmp_path, options, message):
    with pytest.raises(ConfigurationError, match=message):
        wardround.explain(model, table, tmp_path / "why.html", **options)
    assert not any(tmp_path.iterdir())
