"""The `roster` command."""

from collections.abc import Iterable

from wardround.api.arguments import to_list
from wardround.federation.roster import extend_roster
from wardround.storage import PathLike
from wardround.study import Study


def roster(cards: Iterable[PathLike], study: PathLike, *, home: PathLike | None = None) -> Study:
    """Validate the sites' cards and append them to the study file. A card that is already there is skipped.

    Args:
        cards: The files that `enroll` wrote. Unless the study is `open`, the roster must reach three sites.
        study: The study file.
        home: The directory that records whether an update of this study exists; by default WARDROUND_HOME.

    Returns:
        The study with its new roster.
    """
    return extend_roster(study, to_list(cards), home)
