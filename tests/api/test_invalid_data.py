"""Data validation in the commands that train or generate reports."""

import shutil

import pandas as pd
import pytest

import wardround
from tests.support.servers import mock_server
from wardround import DataError


@pytest.fixture
def table(clinics):
    table = pd.read_csv(clinics, dtype=str, keep_default_na=False)[:120]
    return table.assign(image=[str(clinics.parent / image) for image in table["image"]])


def corrupt_first_and_last_images(table, directory):
    (directory / "cut.png").write_bytes(b"\x89PNG")
    return table.assign(image=[str(directory / "cut.png"), *table["image"][1:-1], str(directory / "gone.png")])


def test_enroll_reports_every_invalid_row_before_spending_or_writing(consortium, tmp_path, capsys):
    federation = consortium("private", enroll=False)
    valid_table = federation.tables["ash"].assign(split="train")
    federation.tables["ash"] = corrupt_first_and_last_images(valid_table, tmp_path)
    with pytest.raises(DataError, match=rf"(?s)row {len(valid_table)}: .*gone\.png.*row 1: .*cut\.png"):
        federation.enroll("ash")
    assert not (federation.directory / "ash.card").exists()
    assert wardround.ledger(home=federation.homes / "ash")["sites"] == {}
    federation.enroll("ash", skip_bad_rows=True)
    assert f"Site ash: {len(valid_table) - 2} records" in capsys.readouterr().err


def test_contribute_with_skip_bad_rows_equals_the_table_without_them(consortium, tmp_path):
    federation = consortium("open")
    valid_table = federation.tables["ash"].assign(split="train")
    federation.tables["ash"] = valid_table[1:-1]
    expected = federation.contribute("ash", "expected").read_bytes()
    federation.tables["ash"] = corrupt_first_and_last_images(valid_table, tmp_path).replace({"label": {"red": "ROT"}})
    with pytest.raises(DataError, match="'ROT'"):
        federation.contribute("ash")
    assert federation.contribute("ash", skip_bad_rows=True, label_map={"rot": "red"}).read_bytes() == expected


def test_simulate_omits_and_reports_a_duplicate_of_a_test_image(table, tiny_encoders, tmp_path):
    original = table[table["split"] == "test"].iloc[0]
    table.loc[len(table)] = original.to_dict() | {"patient": "other", "split": "train"}
    table.loc[len(table) - 1, "image"] = str(shutil.copy(original["image"], tmp_path / "secret-name.png"))
    wardround.simulate(table, tmp_path / "out", sites=2, compare=False, **tiny_encoders | {"text_encoder": None})
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "Duplicate images in training and test in 2 rows. 1 left out." in page
    assert "No patient or duplicate image is in both training and test." in page
    assert "secret-name" not in page


@pytest.mark.network
def test_describe_keeps_reports_aligned_with_skip_bad_rows(table, tmp_path):
    with mock_server() as server:
        expected = wardround.describe(table[:6], model="seer", server=server.url)["report"].tolist()
        server.requests.clear()
        with pytest.raises(DataError, match=r"(?s)gone\.png.*cut\.png"):
            wardround.describe(corrupt_first_and_last_images(table[6:12], tmp_path), model="seer", server=server.url)
        assert server.requests == []
        actual = wardround.describe(
            corrupt_first_and_last_images(table[:6], tmp_path), model="seer", server=server.url, skip_bad_rows=True
        )
    assert actual["report"].tolist() == ["", *expected[1:-1], ""]


@pytest.mark.network
def test_simulate_marks_generated_text_and_adds_an_image_only_run(table, tiny_encoders, tmp_path, monkeypatch):
    with mock_server() as server:
        monkeypatch.setenv("WARDROUND_REPORT_SERVER", server.url)
        results = wardround.simulate(table, tmp_path / "out", sites=2, reports="seer", **tiny_encoders)
    modalities = [run["modalities"] for run in results["runs"] if run["method"] == "closed-form"]
    assert modalities[0] == ["image", "text"]
    assert ["image"] in modalities
    assert "generated" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
