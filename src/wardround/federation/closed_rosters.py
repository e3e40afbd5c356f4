"""Marker files, in the home directory, for the rosters under which updates have been aggregated."""

from pathlib import Path

from wardround.errors import PrivacyError
from wardround.federation.messages import parse_round_configs
from wardround.privacy.ledger import open_ledger
from wardround.storage import PathLike, get_home_directory, write_text
from wardround.study import Enrollment, Study, compute_json_digest

MARKER_DIRECTORY = "closed-rosters"


def close_roster(study: Study, home: PathLike | None = None) -> None:
    """Record that the sites on the roster of `study` have contributed. At `open` they can contribute again."""
    if study.privacy.level == "open":
        return
    for enrollment in study.roster:
        write_text(_get_marker_path(enrollment, home), study.fingerprint)


def check_roster_open(study: Study, home: PathLike | None = None) -> None:
    """Reject `study` if this machine has aggregated or sent an update of the same protocol under another roster."""
    if study.privacy.level == "open":
        return
    markers = [_get_marker_path(enrollment, home) for enrollment in study.roster]
    fingerprints = {marker.read_text(encoding="utf-8") for marker in markers if marker.is_file()}
    with open_ledger(home) as ledger:
        entries = ledger.list_entries(account=study.protocol_fingerprint)
    fingerprints |= {config.study for config in parse_round_configs(entries)}
    if fingerprints - {study.fingerprint}:
        raise PrivacyError(
            "The roster is closed: a model or an update already exists for this study, and a site contributes under "
            "one roster only. The study file is unchanged. To add a site, agree a new study with `wardround init`; "
            "the site frees the budget that it reserved for this one with `wardround withdraw`."
        )


def _get_marker_path(enrollment: Enrollment, home: PathLike | None) -> Path:
    name = compute_json_digest([enrollment.protocol, enrollment.signing_key])
    return Path(home or get_home_directory()).expanduser() / MARKER_DIRECTORY / name
