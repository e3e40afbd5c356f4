"""`roster` rejects a roster under which the sites could not contribute."""

import pytest

import wardround
from tests.support.datasets import CLINICS
from wardround import ConfigurationError, PrivacyError


def test_roster_rejects_two_cards_and_leaves_the_study_unchanged(consortium):
    federation = consortium("masked", CLINICS[:2], enroll=False)
    original_study_bytes = federation.study.read_bytes()
    with pytest.raises(ConfigurationError, match=r"at least 3 .* only 'ash', 'birch'"):
        wardround.roster([federation.enroll(name) for name in federation.names], federation.study)
    assert federation.study.read_bytes() == original_study_bytes


def test_roster_rejects_a_new_card_after_a_local_update_or_a_model(consortium):
    federation = consortium("masked", CLINICS[:4], enroll=False)
    *cards, late_card = (federation.enroll(name) for name in federation.names)
    study = wardround.roster(cards, federation.study)
    updates, original_study_bytes = federation.contribute_all(CLINICS[:3]), federation.study.read_bytes()
    with pytest.raises(PrivacyError, match="roster is closed"):
        wardround.roster([late_card], federation.study, home=federation.homes / "ash")
    federation.combine(updates)
    with pytest.raises(PrivacyError, match="roster is closed"):
        wardround.roster([late_card], federation.study)
    assert federation.study.read_bytes() == original_study_bytes
    assert wardround.roster(cards, federation.study) == study
