import json

import pytest

import wardround
from tests.support.datasets import CLINICS
from wardround import Study, WardroundError
from wardround.errors import ProtocolError


def test_roster_appends_keeps_comments_and_ignores_order(consortium):
    parties = consortium("private", CLINICS[:4], enroll=False)
    parties.study.write_text("# agreed on Monday\n" + parties.study.read_text())
    draft, copy = Study.load(parties.study), parties.directory / "copy.toml"
    copy.write_text(parties.study.read_text())
    cards = [parties.enroll(name) for name in parties.names]
    wardround.roster(cards[:3], parties.study)
    study = wardround.roster(cards, parties.study)

    assert study == Study.load(parties.study)
    assert study.site_names == CLINICS[:4]
    assert parties.study.read_text().startswith("# agreed on Monday")
    assert study.protocol_fingerprint == draft.protocol_fingerprint
    assert draft.fingerprint != study.fingerprint == wardround.roster(cards[::-1], copy).fingerprint


def test_roster_rejects_invalid_enrollments(consortium):
    parties, other_parties = (consortium("private", CLINICS[:3], enroll=False) for _ in range(2))
    valid_card, original_study_bytes = parties.enroll("ash"), parties.study.read_bytes()
    forged_card, truncated_card = parties.directory / "forged", parties.directory / "cut"
    forged_card.write_text(json.dumps(json.loads(valid_card.read_text()) | {"name": "phantom"}))
    truncated_card.write_text(valid_card.read_text()[:300])
    for card, message in [
        (other_parties.enroll("birch"), "'birch' was made for another study"),
        (forged_card, "'phantom' has a forged"),
        (truncated_card, "cut is not a card, or is truncated"),
        (parties.enroll("ash", "twin", home=parties.homes / "twin"), "second, different card for 'ash'"),
    ]:
        with pytest.raises(WardroundError, match=message):
            wardround.roster([valid_card, card], parties.study)
        assert parties.study.read_bytes() == original_study_bytes


def test_contribute_rejects_swapped_masking_key(consortium):
    parties = consortium("masked", CLINICS[:3])
    _, birch, cedar = Study.load(parties.study).roster
    parties.study.write_text(parties.study.read_text().replace(birch.masking_key, cedar.masking_key))
    with pytest.raises(ProtocolError, match="'birch' has a forged"):
        parties.contribute("ash")
