"""Generated reports as a study's text, from `init` to `predict`, and `describe` itself."""

import pandas as pd
import pytest
from PIL import Image

import wardround
from tests.support.servers import decode_request_image
from wardround import Study, WardroundError
from wardround.captioning.prompts import PROMPTS
from wardround.cli import main
from wardround.data.reader import read_study_records
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import ConfigurationError, PrivacyError
from wardround.federation import client
from wardround.federation.study_builder import format_study

KEY = "sk-made-up-for-this-test"
SERVED = {"model": "seer", "prompt": "Name the tint.", "size": 64, "served": True}

pytestmark = pytest.mark.network


@pytest.fixture
def site_server(server, monkeypatch):
    monkeypatch.setenv("WARDROUND_REPORT_SERVER", server.url)
    monkeypatch.setenv("WARDROUND_REPORT_KEY", KEY)
    return server


def create_study(encoders=None, **reports):
    text = {"encoder": encoders["text_encoder"]} if encoders else {}
    return Study(labels=("blue", "green", "red"), text=text | {"reports": SERVED | reports}, privacy={"level": "open"})


def test_saved_model_generates_reports_when_predicting(clinics, tiny_encoders, site_server, tmp_path, monkeypatch):
    """The study reads no pixels, so all that it learns comes through the reports."""
    table = pd.read_csv(clinics).head(80).drop(columns="note")
    output_path, root = tmp_path / "out", {"image_root": clinics.parent}
    results = wardround.simulate(table, output_path, study=create_study(tiny_encoders), compare=False, **root)
    assert results["runs"][0]["accuracy"] > 0.85
    assert len(site_server.requests) == 80
    for path in filter(lambda path: path.is_file(), output_path.rglob("*")):
        assert not any(secret.encode() in path.read_bytes() for secret in (KEY, site_server.url))

    model, test_table = wardround.Model.load(output_path / "model"), pd.read_csv(clinics).tail(20)
    assert (model.predict(test_table[["image"]], **root) == test_table["label"]).mean() > 0.85
    assert len(site_server.requests) == 100
    monkeypatch.delenv("WARDROUND_REPORT_SERVER")
    with pytest.raises(ConfigurationError, match="WARDROUND_REPORT_SERVER"):
        model.predict(pd.read_csv(clinics).iloc[100:101], **root)


def test_init_stores_the_prompt_text_and_no_server_setting(archive, tiny_encoders, site_server, tmp_path, capsys):
    encoders = [f"--{name.replace('_', '-')}={value}" for name, value in tiny_encoders.items()]
    path = tmp_path / "study.toml"
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "init",
                str(archive),
                f"--out={path}",
                "--reports=seer",
                "--prompt=skin",
                "--privacy=masked",
                "--yes",
                *encoders,
            ]
        )
    reports = Study.load(path).reports
    assert (reports.model, reports.prompt, reports.served) == ("seer", PROMPTS["skin"], True)
    assert "generated" in path.read_text() and "generated" in capsys.readouterr().err
    assert KEY not in path.read_text() and "127.0.0.1" not in path.read_text()
    assert not site_server.requests


@pytest.mark.parametrize("key", ["server", "url", "api_key", "allow_host"])
def test_study_rejects_server_settings(key):
    with pytest.raises(WardroundError, match=f"{key}: there is no such setting"):
        create_study().replace(text={"reports": SERVED | {key: "x"}})


def test_fingerprint_covers_report_settings_but_not_a_pinned_directory():
    changes = [{}, {"model": "other"}, {"prompt": "Say more."}, {"max_tokens": 5}, {"size": 96}, {"served": False}]
    changes += [{"served": False, "weights": weights} for weights in "ab"]
    assert len({create_study(**change).fingerprint for change in changes}) == len(changes)
    assert create_study(**changes[-1], model="/elsewhere").fingerprint == create_study(**changes[-1]).fingerprint


def test_load_values_follows_the_subset_and_the_study(archive, site_server):
    study = create_study().replace(labels=("0", "1", "2"))
    dataset = EncodedDataset(read_study_records(archive, study), study)
    subset = dataset.take([8, 0, 4]).take([0, 1])
    assert (len(subset), subset.targets.tolist(), site_server.requests) == (2, [2, 0], [])
    assert subset.load_values("text").tolist() == ["sky seen", "rose seen"]
    assert not subset.with_study(study.replace(text={})).get_presence("text").any()


def test_simulate_rejects_notes_combined_with_reports(clinics, tiny_encoders, site_server):
    with pytest.raises(WardroundError, match="notes or generated reports"):
        wardround.simulate(clinics, reports="seer", text="note", **tiny_encoders)
    with pytest.raises(WardroundError, match="Leave out --text"):
        wardround.simulate(clinics, study=create_study(tiny_encoders), text="note")
    with pytest.raises(ConfigurationError, match="--prompt"):
        wardround.simulate(clinics, study=create_study(tiny_encoders), prompt="skin")


def test_describe_appends_report_and_source_columns(clinics, site_server, tmp_path, capsys):
    table = pd.read_csv(clinics, dtype=str).head(4)
    table.to_csv(tmp_path / "in.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(f"describe {tmp_path}/in.csv --out {tmp_path}/out.csv --model seer --image-root {clinics.parent}".split())
    assert "4 generated reports" in capsys.readouterr().out
    output = pd.read_csv(tmp_path / "out.csv", dtype=str)
    pd.testing.assert_frame_equal(output[table.columns], table)
    assert output["report"].str.endswith(" seen").all() and set(output["report_source"]) == {"generated by seer"}
    with pytest.raises(WardroundError, match="already has a column 'report'"):
        wardround.describe(tmp_path / "out.csv", model="seer", image_root=clinics.parent)


@pytest.mark.parametrize(("relative_path", "columns"), [("red/a.png", ["image", "label"]), ("a.png", ["image"])])
def test_describe_reads_a_directory_and_sends_only_pixels(site_server, tmp_path, relative_path, columns):
    path = tmp_path / "images" / relative_path
    path.parent.mkdir(parents=True)
    Image.new("RGB", (9, 9), "red").save(path)
    table = wardround.describe(tmp_path / "images", model="seer", prompt="What is it?")
    assert list(table.columns) == [*columns, "report", "report_source"]
    assert table[["image", "report"]].to_numpy().tolist() == [[str(path), "rose seen"]]
    assert decode_request_image(site_server.requests[0]).shape == (256, 256, 3)
    assert "a.png" not in str(site_server.requests)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "blod"}, "no prompt 'blod'"),
        ({"prompt": ""}, "no prompt ''"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"model": None}, "which model"),
        ({"timeout": -1}, "timeout is -1"),
        ({"api_key": "two words"}, "API key has spaces"),
    ],
)
def test_describe_rejects_an_invalid_option_before_sending(archive, site_server, options, message):
    with pytest.raises(ConfigurationError, match=message):
        wardround.describe(archive, **{"model": "seer"} | options)
    assert not site_server.requests


def test_init_rejects_a_server_at_the_private_level(archive, tiny_encoders, site_server, tmp_path):
    options = {"reports": "seer", "labels": ["0", "1", "2"], "yes": True}
    with pytest.raises(PrivacyError, match=r"`served = true`.*`private` does not allow"):
        wardround.init(archive, tmp_path / "study.toml", **options, **tiny_encoders)
    assert not (tmp_path / "study.toml").exists()


def test_private_study_with_a_server_releases_nothing_and_its_model_predicts(
    clinics, tiny_encoders, site_server, home, tmp_path, monkeypatch
):
    table = pd.read_csv(clinics).drop(columns="note")
    table["image"] = [str(clinics.parent / image) for image in table["image"]]
    tables = {name: table[table["clinic"] == name].head(20) for name in ("ash", "birch", "cedar")}
    study_path, output_path = tmp_path / "study.toml", tmp_path / "refused"
    study_path.write_text(format_study(create_study(tiny_encoders).replace(privacy={"level": "private"})))
    options = {name: {"home": home / name, "yes": True} for name in tables}
    with monkeypatch.context() as patch:  # run the study as 0.1.0 did, without the check
        patch.setattr(client, "check_report_privacy", lambda *_: None)
        for name in tables:
            wardround.enroll(tables[name], study_path, name, tmp_path / f"{name}.card", **options[name])
        wardround.roster([tmp_path / f"{name}.card" for name in tables], study_path)
        updates = [
            wardround.contribute(tables[n], study_path, n, tmp_path / f"{n}.update", **options[n]) for n in tables
        ]
        wardround.combine(updates, study_path, tmp_path / "model")

    for command in (wardround.enroll, wardround.contribute):
        with pytest.raises(PrivacyError, match="`private` does not allow"):
            command(tables["ash"], study_path, "ash", output_path, **options["ash"])
    with pytest.raises(PrivacyError, match="`private` does not allow"):
        wardround.evaluate(
            tmp_path / "model", tables["ash"], study=study_path, name="ash", out=output_path, **options["ash"]
        )
    assert not output_path.exists()
    assert wardround.Model.load(tmp_path / "model").predict_proba(table.tail(3)).shape == (3, 3)
