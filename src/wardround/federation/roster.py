"""Adding the sites' enrollment cards to a study file."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

from wardround.errors import ConfigurationError, ProtocolError, format_list
from wardround.federation.closed_rosters import check_roster_open
from wardround.federation.study_builder import format_roster
from wardround.privacy.enrollment import check_enrollment, check_enrollments, read_enrollment
from wardround.privacy.noise import MIN_SITES
from wardround.storage import PathLike, read_bytes, write_text
from wardround.study import Study, normalize_label


def extend_roster(study_path: PathLike, card_paths: Iterable[PathLike], home: PathLike | None) -> Study:
    """Validate the cards, append the new ones to the study file, and return the resulting study."""
    original = Study.load(study_path)
    enrollments = {normalize_label(enrollment.name): enrollment for enrollment in original.roster}
    for path in card_paths:
        enrollment = read_enrollment(path)
        check_enrollment(enrollment, original)
        if enrollments.setdefault(normalize_label(enrollment.name), enrollment) != enrollment:
            raise ProtocolError(
                f"{path} is a second, different card for {enrollment.name!r}. Site names must be unique. To replace "
                "a card, first delete its [[roster]] block from the study."
            )
    study = original.replace(roster=tuple(enrollments.values()))
    check_enrollments(study)
    if study.privacy.level != "open" and len(study.roster) < MIN_SITES:
        raise ConfigurationError(
            f"Too few sites for masking: a {study.privacy.level} study needs at least {MIN_SITES} on its roster, "
            f"and these cards give only {format_list(study.site_names) or 'none'}. The study file is unchanged. "
            f"Run this again with {MIN_SITES} cards or more."
        )
    if added := study.roster[len(original.roster) :]:
        check_roster_open(study, home)
        text = read_bytes(study_path, "study").decode("utf-8-sig") + format_roster(added)
        try:
            tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            raise ConfigurationError(f"{study_path} has a line `roster = …`. Delete it, and run this again.") from None
        write_text(Path(study_path), text)
    return study
