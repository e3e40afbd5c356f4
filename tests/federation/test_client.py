"""`SiteClient`'s policy, through the file commands: the ledger's checks, and finishing without a site."""

import json
import stat

import numpy as np
import pytest

import wardround
from tests.support.datasets import CLINICS
from wardround import Study, WardroundError
from wardround.errors import DataError, PrivacyError, ProtocolError
from wardround.privacy.accounting import compute_epsilon, compute_mu
from wardround.privacy.keys import encode_base64
from wardround.privacy.ledger import open_ledger
from wardround.privacy.secure_aggregation import decode_fixed_point
from wardround.serialization import TensorFile, strip_prefix

THREE_SITES, FOUR_SITES = CLINICS[:3], CLINICS[:4]


def sum_updates(files):
    parts = [strip_prefix("released", TensorFile.read(file).tensors) for file in files]
    return {name: decode_fixed_point(sum(part[name] for part in parts)) for name in parts[0]}


@pytest.mark.parametrize("level", ["private", "masked"])
def test_repeated_release_is_identical_in_any_row_order(consortium, level):
    parties = consortium(level, THREE_SITES)
    card, update = (parties.directory / "ash.card").read_bytes(), parties.contribute("ash").read_bytes()
    epsilon_spent = parties.get_epsilon_spent("ash")
    parties.tables["ash"] = parties.tables["ash"][::-1]
    assert parties.enroll("ash").read_bytes() == parties.enroll("ash", "elsewhere.card").read_bytes() == card
    assert parties.contribute("ash").read_bytes() == parties.contribute("ash", "elsewhere").read_bytes() == update
    assert parties.get_epsilon_spent("ash") == epsilon_spent == pytest.approx(4 if level == "private" else 0, abs=1e-6)


@pytest.mark.parametrize("level", ["private", "masked"])
@pytest.mark.parametrize("column", ["label", "note", "patient", "image"])
def test_release_rejects_changed_records(consortium, level, column):
    parties = consortium(level, THREE_SITES)
    parties.contribute("ash")
    table = parties.tables["ash"] = parties.tables["ash"].copy()
    row = table.index[(table["split"] == "train") & (table["label"] != "red")][0]
    table.loc[row, column] = parties.tables["birch"]["image"].iloc[0] if column == "image" else "red"
    for step in (parties.enroll, parties.contribute):
        with pytest.raises(PrivacyError, match=r"have changed.*agree a new study"):
            step("ash", "changed")
    assert not (parties.directory / "changed").exists()


def test_enroll_enforces_cap_across_studies_and_names(consortium):
    first_parties = consortium("private", THREE_SITES)
    first_parties.contribute("ash")
    home = first_parties.homes / "ash"
    consortium("private", THREE_SITES).contribute("ash")
    assert first_parties.get_epsilon_spent("ash") == pytest.approx(compute_epsilon(2**0.5 * compute_mu(4, 1e-5), 1e-5))

    wardround.ledger(cap=7, home=home)
    third_parties = consortium("private", THREE_SITES, enroll=False)
    third_parties.tables["renamed"] = third_parties.tables["ash"].iloc[3:]
    for name in ("ash", "renamed"):
        with pytest.raises(PrivacyError, match="past this site's cap of 7"):
            third_parties.enroll(name, home=home)
        assert not (third_parties.directory / f"{name}.card").exists()
    assert third_parties.enroll("birch", home=home).exists()  # other patients


def test_enroll_reserves_budget_of_unfinished_studies(consortium):
    first_parties, second_parties = (consortium("private", THREE_SITES, enroll=False) for _ in range(2))
    wardround.ledger(cap=4.5, home=first_parties.homes / "ash")
    first_parties.enroll("ash")
    with pytest.raises(PrivacyError, match=r"ε = 5\.99, past this site's cap"):
        second_parties.enroll("ash")
    first_parties.withdraw("ash")
    assert second_parties.enroll("ash").exists()


def test_release_rejects_same_records_under_two_names(consortium):
    parties = consortium("private", THREE_SITES, enroll=False)
    home = parties.homes / "shared"
    wardround.roster([parties.enroll(name, home=home) for name in THREE_SITES], parties.study)
    parties.tables["ASH"], parties.tables["birch"] = parties.tables["cedar"].iloc[:9], parties.tables["ash"]
    for step, name in ((parties.contribute, "birch"), (parties.enroll, "ASH")):
        with pytest.raises(PrivacyError, match="already in this study as 'ash'"):
            step(name, home=home)


def test_contribute_rejects_lowered_level_without_roster(consortium):
    parties = consortium("private", THREE_SITES, enroll=False)
    parties.enroll("ash")
    parties.study.write_text(parties.study.read_text().replace('level = "private"', 'level = "open"'))
    with pytest.raises(PrivacyError, match="has been lowered to open"):
        parties.contribute("ash")


def test_contribute_uses_columns_named_at_enrollment(consortium, capsys):
    parties = consortium("private", THREE_SITES, enroll=False)
    parties.tables["ash"] = parties.tables["ash"].rename(columns={"patient": "Fall"})
    wardround.roster(
        [parties.enroll("ash", patient="Fall", text=""), *map(parties.enroll, THREE_SITES[1:])], parties.study
    )
    capsys.readouterr()
    parties.contribute("ash")
    output = capsys.readouterr().err
    assert "patient 'Fall'" in output
    assert ", 0 with a note" in output


def test_enroll_rejects_hint_that_conflicts_with_patient_column(consortium):
    parties = consortium("private", THREE_SITES, enroll=False)
    parties.study.write_text(parties.study.read_text().replace('patient = "patient"', 'patient = "clinic"'))
    with pytest.raises(DataError, match=r"suggests 'clinic'.*also has 'patient'"):
        parties.enroll("ash")


def test_contribute_enforces_cap_lowered_after_enrollment(consortium):
    parties = consortium("private", THREE_SITES)
    wardround.ledger(cap=3, home=parties.homes / "ash")
    with pytest.raises(PrivacyError, match="cap of 3"):
        parties.contribute("ash")


def test_secrets_stay_in_owner_only_ledger(consortium):
    parties = consortium("private", THREE_SITES)
    transmitted_bytes = parties.contribute("ash").read_bytes() + parties.study.read_bytes()
    with open_ledger(parties.homes / "ash") as ledger:
        secrets = [
            ledger.get_or_create_secret(Study.load(parties.study).protocol_fingerprint, "ash", round_number)
            for round_number in (0, 1)
        ]
    for secret in secrets:
        assert not any(
            form in transmitted_bytes for form in (secret, secret.hex().encode(), encode_base64(secret).encode())
        )
    assert stat.S_IMODE((parties.homes / "ash").stat().st_mode) == 0o700
    assert stat.S_IMODE((parties.homes / "ash" / "ledger.sqlite").stat().st_mode) == 0o600


@pytest.mark.parametrize("repeatable_noise", [None], ids=["the system's own randomness"])
def test_noise_is_independent_of_seed(consortium, repeatable_noise):
    parties = consortium("private", THREE_SITES, enroll=False)
    cards = [json.loads(parties.enroll("ash", f"{n}.card", home=parties.homes / str(n)).read_text()) for n in range(2)]
    assert cards[0]["sums"]
    assert all(cards[0]["sums"][name] != cards[1]["sums"][name] for name in cards[0]["sums"])


def test_private_update_metadata_is_independent_of_records(consortium):
    parties = consortium("private")
    parties.tables["fir"] = parties.tables["fir"][parties.tables["fir"]["split"] == "train"].iloc[:1]
    large_site_update, small_site_update = (TensorFile.read(parties.contribute(name)) for name in ("elm", "fir"))
    assert large_site_update.header | {"site": "fir"} == small_site_update.header
    assert large_site_update.compute_size() == small_site_update.compute_size()
    for name, probe in strip_prefix("probe", large_site_update.tensors).items():
        np.testing.assert_array_equal(probe, small_site_update.tensors[f"probe/{name}"])


def test_contribute_rejects_impostor_enrollment(consortium):
    parties = consortium("private", THREE_SITES, enroll=False)
    parties.enroll("ash", "real.card")
    cards = [parties.enroll("ash", home=parties.homes / "impostor"), parties.enroll("birch"), parties.enroll("cedar")]
    wardround.roster(cards, parties.study)
    with pytest.raises(PrivacyError, match="card for 'ash' was not made with a key in"):
        parties.contribute("ash")


@pytest.mark.parametrize("edit", [('level = "private"', 'level = "open"'), ("epsilon = 4.0", "epsilon = 9.0")])
def test_contribute_rejects_study_weakened_after_enrollment(consortium, edit):
    parties = consortium("private", THREE_SITES)
    parties.study.write_text(parties.study.read_text().replace(*edit))
    with pytest.raises(ProtocolError, match="edited since"):
        parties.contribute("ash")


def test_contribute_rejects_too_few_sites(consortium):
    with pytest.raises(WardroundError, match=r"Too few sites.*'ash', 'birch'"):
        consortium("private", CLINICS[:2]).contribute("ash")
    with pytest.raises(PrivacyError, match=r"Too few sites.*2 of 3"):
        consortium("private", THREE_SITES).contribute("ash", without=["cedar"])
    with pytest.raises(PrivacyError, match=r"Too few sites.*3 of 5 would remain, and 4 must"):
        consortium("private").contribute("ash", without=["elm", "fir"])


def test_private_retry_spends_no_more_budget(consortium):
    parties = consortium("private")
    first_attempt = parties.contribute_all(FOUR_SITES)
    with pytest.raises(ProtocolError, match=r"no update from 'fir'.*--without 'fir'"):
        parties.combine(first_attempt)
    with pytest.raises(ProtocolError, match=r"masks would not cancel.*contribute` again with --without 'fir'"):
        parties.combine(first_attempt, without=["fir"])

    second_attempt = parties.contribute_all(FOUR_SITES, "second", without=["fir"])
    assert parties.combine(second_attempt, without=["fir"]).sites == FOUR_SITES
    assert parties.get_epsilon_spent("ash") == pytest.approx(4, abs=1e-6)
    with pytest.raises(PrivacyError, match="further total"):
        parties.contribute("ash", "third", without=["elm"])


@pytest.mark.parametrize(("study_format", "variance"), [(2, 4 / 3), (1, 4 / 3 * 1.15**2 / 0.6)])
def test_private_site_absent_before_round_needs_no_retry_noise(consortium, study_format, variance):
    parties = consortium("private", enroll=False)
    parties.study.write_text(
        parties.study.read_text("utf-8").replace("format = 2", f"format = {study_format}"), "utf-8"
    )
    wardround.roster([parties.enroll(name) for name in CLINICS], parties.study)
    files = parties.contribute_all(FOUR_SITES, without=["fir"])

    sigma = 1 / (compute_mu(4, 1e-5) * 0.9**0.5)
    noise = np.linalg.norm([TensorFile.read(file).header["noise"]["sums"] for file in files])
    assert noise == pytest.approx(sigma * variance**0.5, rel=1e-4)
    assert parties.combine(files, without=["fir"]).sites == FOUR_SITES


def test_private_retry_keeps_full_noise_in_difference_of_aggregates(consortium):
    parties = consortium("private")
    first_attempt, second_attempt = (
        parties.contribute_all(),
        parties.contribute_all(FOUR_SITES, "second", without=["fir"]),
    )
    first_total, second_total = sum_updates(first_attempt), sum_updates(second_attempt)
    name = max(first_total, key=lambda name: first_total[name].size)
    sigma = TensorFile.read(first_attempt[0]).header["noise"][name] / np.sqrt(1.15 / 4)
    assert np.std(first_total[name] - second_total[name]) > sigma
    assert np.abs(sum_updates([first_attempt[-1]])[name]).mean() > 1e8  # and the absent site's own file stays masked


def test_masked_retry_requires_signed_withdrawal(consortium):
    parties, other_parties = consortium("masked"), consortium("masked")
    parties.contribute_all(FOUR_SITES)
    with pytest.raises(PrivacyError, match="Ask 'fir' to run `wardround withdraw`"):
        parties.contribute("ash", "second", without=["fir"])
    with pytest.raises(PrivacyError, match="withdrawal of 'fir' has a forged signature, or is for another study"):
        parties.contribute("ash", "second", without=["fir"], withdrawals=[other_parties.withdraw("fir")])
    with pytest.raises(ProtocolError, match="'elm' has already made its last update"):
        parties.withdraw("elm")

    second_attempt = parties.contribute_all(
        FOUR_SITES, "second", without=["fir"], withdrawals=[parties.withdraw("fir")]
    )
    expected = consortium("open", FOUR_SITES).run_all_rounds().predict_proba(parties.table)
    np.testing.assert_array_equal(
        parties.combine(second_attempt, without=["fir"]).predict_proba(parties.table), expected
    )
    with pytest.raises(PrivacyError, match="has withdrawn"):
        parties.contribute("fir")
