"""The columns that a site pinned at enrolment. The study's hints are outside its fingerprint, so cannot be trusted."""

from dataclasses import replace

from wardround.data.options import NO_TEXT, DataOptions
from wardround.data.records import Records
from wardround.log import get_logger
from wardround.privacy.ledger import Ledger, SiteColumns, open_ledger
from wardround.storage import LEDGER_FILE, get_home_directory
from wardround.study import Columns, Study, normalize_label

logger = get_logger(__name__)


def find_site_columns(ledger: Ledger, study: Study, site_name: str | None = None) -> SiteColumns | None:
    """Return the columns that this ledger's site uses in a study.

    Args:
        ledger: The site's ledger.
        study: The study, or a model's copy of it.
        site_name: Selects among sites that share the ledger. Without it, they must all use the same columns.
    """
    found = [
        columns
        for protocol, site in ledger.find_participations(study)
        if normalize_label(site) == normalize_label(site_name or site)
        and (columns := ledger.get_site_columns(protocol, site))
    ]
    return found[0] if len(set(found)) == 1 else None


def load_site_columns(study: Study) -> SiteColumns | None:
    """As `find_site_columns`, for a command that needs no ledger otherwise. It creates none."""
    if not (get_home_directory() / LEDGER_FILE).is_file():
        return None
    with open_ledger() as ledger:
        return find_site_columns(ledger, study)


def apply_site_columns(
    study: Study, site_columns: SiteColumns | None, options: DataOptions, *, required: tuple[str, ...] = ()
) -> tuple[Study, DataOptions]:
    """Make a site's pinned columns replace the study's hints. Options that the caller gave take precedence.

    Args:
        study: The study with the coordinator's hints.
        site_columns: From the ledger; None changes nothing.
        options: The caller's column options.
        required: The roles whose pinned column the table must have. The others are used if it has them.

    Returns:
        The study and the options to read the data with.
    """
    if site_columns is None:
        return study, options
    pinned = site_columns.columns.model_dump(exclude_defaults=True)
    hints = site_columns.columns if site_columns.is_resolved else study.columns.model_copy(update=pinned)
    defaults = {role: value for role, value in pinned.items() if role in (*required, "one_row_per_patient")}
    given = {name: value for name, value in options.columns if value == "" or value}
    if hints.text == NO_TEXT:
        hints = hints.model_copy(update={"text": ()})
        defaults.pop("text", None)
        if study.text and not study.reports and "text" not in given:
            logger.warning(
                "This site enrolled without notes, so none are read. To read them, name their column with --text."
            )
            defaults["text"] = NO_TEXT
    options = replace(options.replace_columns(**defaults | given), pinned_patient=site_columns.columns.patient)
    return study.replace(columns=hints), options


def resolve_site_columns(records: Records, options: DataOptions) -> Columns:
    """Return the columns to pin for records that were read with `options`."""
    resolved = {
        "text": records.columns.text or NO_TEXT,
        "one_row_per_patient": options.columns.one_row_per_patient,
    }
    if records.columns.patient and not records.has_patient_column:
        resolved["patient"] = None  # a lesion id that the site did not name
    return records.columns.model_copy(update=resolved)
