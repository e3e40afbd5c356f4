"""A site's signed statement that it sends no update from some round on.

Two exact aggregates, with and without a site, reveal that site's update. So at the `masked` level the other sites
exclude one only on its own signature, never at the coordinator's request alone.
"""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import ValidationError

from wardround.errors import FileFormatError, PrivacyError
from wardround.privacy.enrollment import get_enrollment
from wardround.privacy.keys import SiteKeys, is_signed_by
from wardround.storage import PathLike, read_bytes
from wardround.study import FrozenConfig, Study


class Withdrawal(FrozenConfig):
    """The content of a withdrawal file. `study` is the study's fingerprint."""

    format: Literal[1] = 1
    study: str
    site: str
    from_round: int
    signature: str

    @classmethod
    def create_signed(cls, study: Study, site: str, from_round: int, keys: SiteKeys) -> Self:
        """Return the withdrawal of `site`, signed with its `keys`."""
        signature = keys.sign("withdrawal", [study.fingerprint, site, from_round])
        return cls(study=study.fingerprint, site=site, from_round=from_round, signature=signature)

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a withdrawal file. Its signature is not verified."""
        try:
            return cls.model_validate_json(read_bytes(path, "withdrawal"))
        except ValidationError:
            raise FileFormatError(
                f"{path} is not a withdrawal. Give the file that `wardround withdraw` wrote."
            ) from None


def check_withdrawn(study: Study, sites: Iterable[str], round_number: int, withdrawals: Iterable[Withdrawal]) -> None:
    """Raise unless each of `sites` has signed that it sends no update in round `round_number`."""
    by_site = {withdrawal.site: withdrawal for withdrawal in withdrawals}
    for site in sites:
        if (withdrawal := by_site.get(site)) is None:
            raise PrivacyError(
                f"If the coordinator does hold an update from {site!r}, a second exact total would reveal it. Ask "
                f"{site!r} to run `wardround withdraw`, and give its file as --withdrawal. If it cannot, confirm with "
                "it directly that it sent nothing, and agree a new study without it."
            )
        content = [study.fingerprint, site, withdrawal.from_round]
        if not is_signed_by(get_enrollment(study, site), "withdrawal", content, withdrawal.signature):
            raise PrivacyError(
                f"The withdrawal of {site!r} has a forged signature, or is for another study or roster. Ask that site."
            )
        if withdrawal.from_round > round_number:
            raise PrivacyError(f"{site!r} did send an update in round {round_number}. The coordinator must use it.")
