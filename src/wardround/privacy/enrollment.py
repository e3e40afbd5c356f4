"""Enrolments ("cards" in the manual) and rosters: the sites of a study, with keys that every site can verify."""

import json
import math

import numpy as np

from wardround.errors import FileFormatError, PrivacyError, ProtocolError, format_list
from wardround.privacy.keys import SiteKeys, decode_base64, encode_base64, is_signed_by
from wardround.privacy.noise import MIN_SITES, get_min_site_count
from wardround.privacy.release import GaussianMechanism
from wardround.privacy.secure_aggregation import decode_fixed_point
from wardround.storage import PathLike, read_bytes
from wardround.study import Enrollment, Study, check_format, compute_json_digest, format_fingerprint, validate_config


def sign_enrollment(study: Study, keys: SiteKeys, mechanism: GaussianMechanism) -> Enrollment:
    """Return the signed enrolment that holds the public `keys` and the tensors released through `mechanism`."""
    sums = {
        name: encode_base64(decode_fixed_point(values).astype("<f4").tobytes())
        for name, values in mechanism.tensors.items()
    }
    fields = {"name": mechanism.site, "protocol": study.protocol_fingerprint, "sums": sums, "noise": mechanism.noise}
    fields |= {"signing_key": keys.signing_key, "masking_key": keys.masking_key, "signature": ""}
    unsigned = validate_config(Enrollment, fields, "The site's card")
    return unsigned.model_copy(update={"signature": keys.sign("card", _get_signed_fields(unsigned))})


def read_enrollment(path: PathLike) -> Enrollment:
    """Read a card file. Its signature is not verified."""
    try:
        fields = dict(json.loads(read_bytes(path, "card")))
    except (ValueError, TypeError):
        raise FileFormatError(f"{path} is not a card, or is truncated. Ask for the file that `enroll` wrote.") from None
    check_format(fields.get("format"), 1, path)
    return validate_config(Enrollment, fields, f"The card {path}")


def decode_enrollment_sums(enrollment: Enrollment) -> dict[str, np.ndarray]:
    """Return an enrolment's noisy sums as flat float64 arrays."""
    return {
        name: np.frombuffer(decode_base64(text), "<f4").astype(np.float64) for name, text in enrollment.sums.items()
    }


def sum_enrollments(study: Study) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Return each tensor summed over the roster, and the standard deviation of the noise in each sum."""
    roster = sorted(study.roster, key=lambda enrollment: enrollment.name)
    parts = [decode_enrollment_sums(enrollment) for enrollment in roster]
    sums = {name: np.sum([part[name] for part in parts], axis=0) for name in (parts[0] if parts else ())}
    return sums, {name: math.hypot(*(enrollment.noise[name] for enrollment in roster)) for name in sums}


def format_enrollment_fingerprint(enrollment: Enrollment) -> str:
    """Return the fingerprint of an enrolment, as shown to users."""
    return format_fingerprint(compute_json_digest(_get_signed_fields(enrollment)))


def check_enrollment_integrity(enrollment: Enrollment) -> None:
    """Reject an enrolment with an invalid signature or non-finite sums."""
    if not is_signed_by(enrollment, "card", _get_signed_fields(enrollment), enrollment.signature):
        raise ProtocolError(
            f"The card of {enrollment.name!r} has a forged or damaged signature. Ask that site for it again."
        )
    try:
        is_valid = enrollment.sums.keys() == enrollment.noise.keys() and all(
            np.isfinite(s).all() for s in decode_enrollment_sums(enrollment).values()
        )
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ProtocolError(f"The card of {enrollment.name!r} holds sums that are not finite numbers. Leave it out.")


def check_enrollment(enrollment: Enrollment, study: Study) -> None:
    """Reject an enrolment that is invalid or belongs to another study than `study`."""
    check_enrollment_integrity(enrollment)
    if enrollment.protocol != study.protocol_fingerprint:
        raise ProtocolError(
            f"The card of {enrollment.name!r} was made for another study, or the study was edited since. "
            "Undo the edit, or have the site enrol with this study file."
        )


def check_enrollments(study: Study) -> None:
    """Reject a roster with an enrolment that is invalid, duplicates a key, or differs from the others in size."""
    for enrollment in study.roster:
        check_enrollment(enrollment, study)
    for enrollment in study.roster[1:]:
        if _get_sum_sizes(enrollment) != _get_sum_sizes(study.roster[0]):
            raise ProtocolError(
                f"The cards of {study.roster[0].name!r} and {enrollment.name!r} hold sums of different sizes. "
                "All sites must enrol with the same version of wardround."
            )
    keys = [enrollment.masking_key for enrollment in study.roster]
    if duplicates := [enrollment.name for enrollment in study.roster if keys.count(enrollment.masking_key) > 1]:
        raise ProtocolError(f"The cards of {format_list(duplicates)} share a key. Each site must enrol for itself.")


def check_roster(study: Study) -> None:
    """Reject a roster that is invalid, or too small for the study's privacy level."""
    check_enrollments(study)
    if study.privacy.level != "open" and len(study.roster) < MIN_SITES:
        raise PrivacyError(
            f"Too few sites for masking: a {study.privacy.level} study needs at least {MIN_SITES} on its roster, "
            f"and this one has {format_list(study.site_names) or 'none'}. Each site runs `wardround enroll`, and the "
            "coordinator adds their cards with `wardround roster`."
        )


def check_remaining_sites(study: Study, absent: tuple[str, ...]) -> None:
    """Reject a round that has too few sites for masking without the `absent` ones."""
    site_count = len(study.roster)
    remaining_count, min_count = site_count - len(absent), get_min_site_count(site_count)
    if study.privacy.level != "open" and remaining_count < min_count:
        raise PrivacyError(
            f"Too few sites for masking: without {format_list(absent)}, {remaining_count} of {site_count} would "
            f"remain, and {min_count} must. Wait for the missing sites, or agree a new study among the others."
        )


def get_enrollment(study: Study, name: str) -> Enrollment:
    """Return the enrolment of the site `name` on the study's roster."""
    for enrollment in study.roster:
        if enrollment.name == name:
            return enrollment
    raise ProtocolError(
        f"{name!r} is not on the roster, which has {format_list(study.site_names, 50)}. Check the name."
    )


def _get_signed_fields(enrollment: Enrollment) -> dict[str, object]:
    return enrollment.model_dump(mode="json", exclude={"signature"})


def _get_sum_sizes(enrollment: Enrollment) -> dict[str, int]:
    return {name: len(text) for name, text in enrollment.sums.items()}
