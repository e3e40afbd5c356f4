"""The ledger enforces the conditions for parallel composition independently of its callers."""

from dataclasses import replace

import pytest

from wardround.errors import PrivacyError
from wardround.privacy.ledger import (
    LedgerEntry,
    build_evaluation_account,
    compute_budget,
    compute_total_epsilon,
    open_ledger,
)
from wardround.study import Privacy

EVALUATION = build_evaluation_account("study", "model")


def create_entry(protocol, site="north"):
    return LedgerEntry(protocol, site, 1, "update", "private", compute_budget(Privacy()), 1.0, "", "", "", "")


def create_digests(*images):
    return [bytes([image]) * 32 for image in images]


@pytest.mark.parametrize(("first", "second"), [("study", EVALUATION), (EVALUATION, "study")])
def test_add_entry_rejects_patient_in_both_phases(home, first, second):
    with open_ledger() as ledger:
        ledger.add_entry(create_entry(first), create_digests(1, 2, 3), ["7", "8", "(row 4)"])
        for site, images, patients in [("north", [4], ["7"]), ("north", [1], ["9"]), ("south", [1], ["9"])]:
            with pytest.raises(PrivacyError, match="would pay its ε twice"):
                ledger.add_entry(create_entry(second, site), create_digests(*images), patients)
        with pytest.raises(PrivacyError, match="had patient ids, and these do not"):
            ledger.add_entry(create_entry(second), create_digests(4))
        assert len(ledger.list_entries()) == 1
        ledger.add_entry(create_entry(second), create_digests(4, 5), ["9", "(row 4)"])
        ledger.add_entry(create_entry(second, "south"), create_digests(6), ["7"])
        assert compute_total_epsilon(ledger.list_entries()) == pytest.approx(4)


def test_compute_total_epsilon_composes_evaluations_sequentially():
    two_studies = compute_total_epsilon([create_entry("study"), create_entry("another")])
    assert two_studies > 5.9
    assert (
        compute_total_epsilon(
            [create_entry("study"), create_entry(EVALUATION), create_entry(build_evaluation_account("study", "next"))]
        )
        == two_studies
    )
    assert compute_total_epsilon([create_entry("another"), create_entry(EVALUATION)]) == two_studies


def test_add_entry_accepts_ids_when_training_had_none(home):
    with open_ledger() as ledger:
        ledger.add_entry(create_entry("study"), create_digests(1, 2))
        with pytest.raises(PrivacyError, match="would pay its ε twice"):
            ledger.add_entry(create_entry(EVALUATION), create_digests(2, 3), ["7"])
        ledger.add_entry(create_entry(EVALUATION), create_digests(3), ["7"])
        assert len(ledger.list_entries()) == 2


def test_check_cap_counts_evaluations_at_enrollment(home):
    with open_ledger() as ledger:
        ledger.set_cap(6)
        ledger.add_entry(replace(create_entry("study"), round=0, kind="card", budget_fraction=0.15), create_digests(1))
        ledger.add_entry(create_entry(EVALUATION), create_digests(2))
        ledger.check_cap("another", "north", create_digests(2), compute_budget(Privacy()), enrolling=True)
        ledger.add_entry(create_entry(build_evaluation_account("study", "next")), create_digests(2))
        with pytest.raises(PrivacyError, match="past this site's cap of 6"):
            ledger.check_cap("another", "north", create_digests(2), compute_budget(Privacy()), enrolling=True)


def test_list_entries_filters_by_study_account_and_site(home):
    entries = [create_entry("study"), create_entry(EVALUATION), create_entry("study", "south"), create_entry("other")]
    with open_ledger() as ledger:
        for entry in entries:
            ledger.add_entry(entry, ())
        assert ledger.list_entries() == entries
        assert ledger.list_entries(study="study", site="north") == entries[:2]
        assert ledger.list_entries(account="study") == [entries[0], entries[2]]
