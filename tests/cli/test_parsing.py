from pathlib import Path
from unittest.mock import Mock

import pytest

import wardround
from wardround.cli.options import DataFlags, StudyFlags, parse_settings
from wardround.data.options import DataKeywords
from wardround.federation.study_builder import StudyOptions


@pytest.mark.parametrize(("flags", "keywords"), [(DataFlags, DataKeywords), (StudyFlags, StudyOptions)])
def test_option_group_has_an_option_for_every_keyword(flags, keywords):
    assert flags.__annotations__.keys() == keywords.__annotations__.keys()


def test_option_group_passes_only_the_given_options(run_command, monkeypatch):
    monkeypatch.setitem(vars(wardround), "init", init := Mock())
    arguments = ["--no-mask", "--text", "", "--label", "a", "--label", "b", "--image-root", "images", "--skip-bad-rows"]
    assert run_command("init", "table.csv", *arguments)[0] == 0
    grouped = DataFlags.__annotations__ | StudyFlags.__annotations__
    actual = {name: value for name, value in init.call_args.kwargs.items() if name in grouped}
    assert actual == {
        "mask": False,
        "text": [""],
        "label": ["a", "b"],
        "image_root": Path("images"),
        "skip_bad_rows": True,
    }


def test_option_group_discards_ignored_options_and_rejects_omitted_ones(run_command, monkeypatch):
    monkeypatch.setitem(vars(wardround), "predict", predict := Mock(return_value=[]))
    arguments = ["predict", "model", "table.csv", "--out", "out.csv"]
    assert run_command(*arguments, "--label", "finding", "--patient", "case")[0] == 0
    assert predict.call_args.kwargs == {"overwrite": False, "patient": "case"}
    assert run_command(*arguments, "--site", "clinic")[0] == 2


def test_parse_settings_reads_toml_values_and_bare_words():
    assert parse_settings(["rounds=3", "tuning=full", "keep_best=false"]) == {
        "rounds": 3,
        "tuning": "full",
        "keep_best": False,
    }
    with pytest.raises(wardround.ConfigurationError, match="KEY=VALUE"):
        parse_settings(["rounds"])
