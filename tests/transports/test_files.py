"""The file transport: `combine` rejects each invalid update by name, and writes no model."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import wardround
from tests.support import datasets
from wardround import WardroundError
from wardround.errors import ConfigurationError, EncoderError, PrivacyError
from wardround.serialization import TensorFile
from wardround.transports.files import is_evaluation

THREE_SITES = datasets.CLINICS[:3]


def assert_refused(parties, files, message, **options):
    with pytest.raises(WardroundError, match=message):
        parties.combine(files, **options)
    assert not (parties.directory / "model").exists()


def tamper_with_update(path, change):
    """Alter an update's tensors and recompute its checksum, as a faulty or dishonest sender would."""
    update = TensorFile.read(path)
    tensors = {name: tensor.copy() for name, tensor in update.tensors.items()}
    change(tensors)
    replace(update, tensors=tensors).write(path)


def test_combine_rejects_truncated_or_altered_update(consortium):
    parties = consortium("open", THREE_SITES)
    files = parties.contribute_all()
    content = files[1].read_bytes()
    for length in (0, 5, 200, len(content) - 1):
        files[1].write_bytes(content[:length])
        assert_refused(parties, files, r"birch\.update.* is truncated")
    files[1].write_bytes(content[:-9000] + bytes([content[-9000] ^ 1]) + content[-8999:])
    assert_refused(parties, files, r"birch\.update was altered")
    files[1].write_bytes(content.replace(b"birch", b"larch"))
    assert_refused(parties, files, r"birch\.update was altered")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors["released/gram"].put(3, np.nan), "birch.*NaN"),
        (lambda tensors: tensors["released/gram"].put(3, -np.inf), "birch.*infinity"),
        (lambda tensors: tensors["released/gram"].put(3, 4e8), "birch.*overflows"),
        (lambda tensors: tensors.update({"released/gram": tensors["released/gram"][1:]}), "birch.*wrong shape"),
        (lambda tensors: tensors.pop("released/gram"), "birch.*missing"),
        (lambda tensors: tensors.update({"probe/image": tensors["probe/image"] * 0.9}), "birch.*other features"),
    ],
)
def test_combine_rejects_invalid_tensors(consortium, change, message):
    parties = consortium("open", THREE_SITES)
    files = parties.contribute_all()
    tamper_with_update(files[1], change)
    assert_refused(parties, files, message)


@pytest.mark.parametrize("level", ["open", "private"])
def test_combine_rejects_duplicate_or_foreign_update(consortium, level):
    parties, other_parties = consortium(level, THREE_SITES), consortium(level, THREE_SITES)
    files = parties.contribute_all()
    assert_refused(parties, [*files, shutil.copy(files[0], parties.directory / "copy")], "'ash' is given twice")
    assert_refused(parties, [other_parties.contribute("ash"), *files[1:]], "'ash'.*another study")


def test_contribute_and_combine_reject_other_encoder_weights(consortium, tmp_path, tiny_encoders):
    parties = consortium("open", THREE_SITES)
    study_text = parties.study.read_text()
    other_encoder = datasets.write_image_encoder(tmp_path / "other", seed=1)
    parties.study.write_text(study_text.replace(tiny_encoders["image_encoder"], str(other_encoder)))
    with pytest.raises(EncoderError, match="other weights"):
        parties.contribute("ash")

    lines = parties.study.read_text().splitlines()
    parties.study.write_text("\n".join(line for line in lines if not line.startswith("weights")))
    foreign_update = parties.contribute("ash")
    parties.study.write_text(study_text)
    assert_refused(parties, [foreign_update, parties.contribute("birch")], "'ash'.*other image encoder weights")


def test_contribute_accepts_pinned_encoder_in_another_directory(consortium, tmp_path, tiny_encoders):
    parties = consortium("open", THREE_SITES)
    study_text, copied_encoder = (
        parties.study.read_text(),
        shutil.copytree(tiny_encoders["image_encoder"], tmp_path / "moved"),
    )
    parties.study.write_text(study_text.replace(tiny_encoders["image_encoder"], str(copied_encoder)))
    update = parties.contribute("ash")
    parties.study.write_text(study_text)
    assert parties.combine([update, parties.contribute("birch")]).sites == ("ash", "birch")


def test_combine_rejects_forged_update(consortium):
    parties = consortium("private", THREE_SITES)
    files = parties.contribute_all()
    tamper_with_update(files[2], lambda tensors: tensors[max(tensors)].put(0, 7))
    assert_refused(parties, files, "'cedar'.*forged")


def test_combine_rejects_update_for_another_roster(consortium):
    parties = consortium("masked", enroll=False)
    cards = [parties.enroll(name) for name in parties.names]
    wardround.roster(cards[:3], parties.study)
    stale_update = parties.contribute("ash")
    wardround.roster(cards, parties.study)
    assert_refused(parties, [stale_update, *parties.contribute_all(parties.names[1:])], "'ash'.*another roster")
    with pytest.raises(PrivacyError, match="under another roster"):
        parties.contribute("ash", "again")


def test_combine_rejects_file_of_another_kind(consortium):
    parties = consortium("open", THREE_SITES)
    parties.combine(parties.contribute_all(), "first")
    assert_refused(
        parties, [parties.directory / "first" / "model.safetensors"], "is a wardround model file, not the update"
    )
    assert_refused(parties, [parties.study], "is not a wardround update")


def test_contribute_and_combine_require_overwrite(consortium):
    parties = consortium("open", THREE_SITES)
    files = parties.contribute_all()
    parties.combine(files)
    original_bytes = files[0].read_bytes()
    with pytest.raises(ConfigurationError, match="--overwrite"):
        parties.combine(files[:2])
    with pytest.raises(ConfigurationError, match="--overwrite"):
        parties.contribute("birch", files[0].name)
    with pytest.raises(ConfigurationError, match="is an input"):
        parties.contribute("birch", parties.study.name, overwrite=True)
    assert files[0].read_bytes() == original_bytes
    assert wardround.Model.load(parties.directory / "model").sites == THREE_SITES
    assert parties.combine(files[:2], overwrite=True).sites == THREE_SITES[:2]
    with pytest.raises(ConfigurationError, match="was not written by this command"):
        parties.combine(files, ".", overwrite=True)


def test_combine_reports_transferred_bytes(consortium):
    parties = consortium("open")
    files = parties.contribute_all()
    parties.combine(files)
    [run] = json.loads((parties.directory / "model/results.json").read_text())["runs"]
    assert run["bytes_up"] == sum(file.stat().st_size for file in files)
    assert run["bytes_down"] == len(files) * (parties.directory / "model/model.safetensors").stat().st_size


def test_is_evaluation_reads_the_declared_kind(tmp_path):
    TensorFile("evaluation", {}, {}).write(tmp_path / "counts")
    TensorFile("update", {"kind": "evaluation"}, {}).write(tmp_path / "update")
    (tmp_path / "text").write_text("evaluation")
    names = ["counts", "update", "text", "missing", "."]
    assert [is_evaluation(tmp_path / name) for name in names] == [True, False, False, False, False]
