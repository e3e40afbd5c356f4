"""Building a study from one site's records, and formatting it as commented TOML."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import tomlkit

from wardround.captioning.configuration import build_report_spec
from wardround.captioning.server_config import ServerConfig
from wardround.data.images import read_longest_side
from wardround.data.label_order import sort_labels
from wardround.data.labels import parse_labels
from wardround.data.options import DataKeywords
from wardround.data.records import Records, split_labels
from wardround.encoders.configuration import configure_encoders
from wardround.encoders.weights import override_encoder_paths
from wardround.errors import ConfigurationError, DataError
from wardround.log import get_logger
from wardround.methods.registry import build_method, get_method_defaults
from wardround.study import (
    LABEL_SEPARATOR,
    STUDY_FORMAT,
    Enrollment,
    ReportSpec,
    Study,
    normalize_label,
    parse_pairs,
    validate_config,
)

logger = get_logger(__name__)

# Small images gain little from further upsampling, and encode four times faster at half the default size.
MAX_SMALL_IMAGE_SIDE, SMALL_IMAGE_SIZE, DEFAULT_IMAGE_SIZE = 64, 112, 224
IMAGE_SAMPLE_COUNT = 32

type Synonyms = Mapping[str, str | Iterable[str]] | Iterable[str]

TOML_COMMENTS = {
    "id": "Tells this study from others with the same settings.",
    "labels": "Public. Every site's labels must be among these. Keep their order, which scikit-learn expects.",
    "multi_label": "Whether a record may have several labels, written as a|b.",
    "hold_out": "The share of its patients that a site keeps back for `evaluate`, unless its data marks a split.",
    "image": "A transformers encoder, by hub name or directory. `weights` pins its files.",
    "text": "Rows without a note, and sites without notes, still take part.\n"
    '# `mask` takes words that name a label out of the notes. Add more with synonyms = { label = ["word"] }.',
    "reports": "The text is generated: a vision-language model writes a report on each image, at each site.",
    "method": "The method's settings go here too.",
    "privacy": "private: noise protects each patient. masked: exact totals. open: each site's own update.",
    "columns": "Hints for finding columns, and no part of the agreement. Each site may name its own.",
    "public_data": "Coordinates computed from public records, pinned by `sha256`. They cannot be edited.",
}


class StudyOptions(TypedDict, total=False):
    """The study settings that `init` and `simulate` share. An omitted one is inferred from the data or the method.

    Attributes:
        multi_label: Whether a record may have several labels; by default, whether any has.
        mask: Whether words that name a label are removed from notes; by default True.
        synonyms: Further words to mask, by label or as "LABEL=WORD" strings.
        image_size: The side, in pixels, that images are resized to.
        reports: A vision-language model whose generated reports are the study's text.
        prompt: That model's prompt. It also selects generated reports.
        image_encoder: A transformers model, by hub name or directory.
        text_encoder: A transformers model, by hub name or directory.
    """

    multi_label: bool | None
    mask: bool | None
    synonyms: Synonyms
    image_size: int | None
    reports: str | None
    prompt: str | None
    image_encoder: str | None
    text_encoder: str | None


class StudyKeywords(StudyOptions, DataKeywords):
    """The keywords of a command that builds a study from data."""


def build_study(
    records: Records,
    *,
    method: str,
    settings: dict[str, Any],
    privacy: dict[str, Any],
    labels: Sequence[str] = (),
    hold_out: float = 0.0,
    seed: int = 0,
    **options: Unpack[StudyOptions],
) -> Study:
    """Return a validated study for `records`, with pinned encoder weights and without an id.

    Args:
        records: One site's labeled records.
        method: The method's name.
        settings: The method's settings.
        privacy: The fields of `[privacy]`.
        labels: All labels; by default those of `records`.
        hold_out: The fraction of patients that a site holds out if its data marks no split.
        seed: The study's seed.
        **options: The inputs' settings.
    """
    multi_label, image_size = options.get("multi_label"), options.get("image_size")
    image_encoder, text_encoder = options.get("image_encoder"), options.get("text_encoder")
    assert records.labels is not None
    if multi_label is None:
        multi_label = any(LABEL_SEPARATOR in cell for cell in set(records.labels))
    defaults = get_method_defaults(method, settings)
    fields: dict[str, Any] = {"labels": labels or _infer_labels(records, multi_label), "multi_label": multi_label}
    fields |= {"hold_out": hold_out, "seed": seed, "privacy": privacy, "method": {**settings, "name": method}}
    fields["format"] = STUDY_FORMAT
    # `label_map` is local: at another site the same code may have another meaning.
    fields["columns"] = records.columns.model_copy(update={"site": None, "label_map": {}})
    if records.images is not None:
        size = image_size or (SMALL_IMAGE_SIZE if are_images_small(records.images) else DEFAULT_IMAGE_SIZE)
        fields["image"] = {"encoder": defaults.image_encoder, "size": size}
    if text_fields := _build_text_fields(records, method, defaults.text, options):
        fields["text"] = {"encoder": defaults.text_encoder, **text_fields}
    study = override_encoder_paths(validate_config(Study, fields, "The study"), image_encoder, text_encoder)
    study = study.replace(labels=sort_labels(study.labels, multi_label=multi_label))
    records.encode_indicators(study.labels, multi_label=multi_label)
    build_method(study)
    return configure_encoders(study, use_native_size=bool(image_encoder) and not image_size)


def assign_new_id(study: Study) -> Study:
    """Return `study` with a random id, which distinguishes it from studies with the same settings."""
    return study.replace(id=secrets.token_hex(8))


def format_study(study: Study) -> str:
    """Return `study` as commented TOML, without its roster."""
    fields = study.model_dump(mode="json", exclude={"roster"}, exclude_none=True)
    if study.privacy.level != "private":
        fields["privacy"] = {"level": study.privacy.level}
    if study.reports:
        del fields["text"]["mask"]
    for basis in fields.get("public_data", {}).values():  # a literal string is much faster to parse
        basis["tensors"] = tomlkit.string(basis["tensors"], literal=True, multiline=True)
    parts = ["# A wardround study. Every site works from the same copy, so edit it before anyone enrols.\n"]
    for key, value in fields.items():
        if isinstance(value, dict):
            value = {name: setting for name, setting in value.items() if setting not in ([], {})}
        topic = "reports" if key == "text" and study.reports else key
        comment = f"# {TOML_COMMENTS[topic]}\n" if topic in TOML_COMMENTS else ""
        parts.append(("\n" if isinstance(value, dict) else "") + comment + tomlkit.dumps({key: value}))
    return "".join(parts)


def format_roster(enrollments: Sequence[Enrollment]) -> str:
    """Return `[[roster]]` tables to append to a study file, which preserves its comments."""
    return "\n" + tomlkit.dumps({"roster": [enrollment.model_dump(mode="json") for enrollment in enrollments]})


def _build_text_fields(records: Records, method: str, text_use: str, options: StudyOptions) -> dict[str, Any] | None:
    """Return the fields of `[text]` except the encoder, or None. `text_use` is the method's default for `text`."""
    columns, reports, prompt = records.columns.text, options.get("reports"), options.get("prompt")
    if text_use == "never":
        if columns or reports or prompt:
            logger.warning(f"{method} reads images alone, so its study has no text.")
    elif reports or prompt or (text_use == "always" and not columns):
        return {"reports": _build_report_spec(records, reports, prompt)}
    elif columns:
        mask, synonyms = options.get("mask") is not False, _parse_synonyms(options.get("synonyms", ()))
        return {"fields": columns if len(columns) > 1 else (), "mask": mask, "synonyms": synonyms}
    elif options.get("text_encoder") or options.get("synonyms"):
        raise ConfigurationError("--text-encoder or --synonym is given, but no notes. Name their column with --text.")
    return None


def _parse_synonyms(synonyms: Synonyms) -> dict[str, list[str]]:
    if isinstance(synonyms, Mapping):
        return {label: [words] if isinstance(words, str) else list(words) for label, words in synonyms.items()}
    words_by_label: dict[str, list[str]] = {}
    for label, word in parse_pairs(synonyms, "--synonym", "LABEL=WORD"):
        words_by_label.setdefault(label, []).append(word)
    return words_by_label


def _infer_labels(records: Records, multi_label: bool) -> list[str]:
    assert records.labels is not None
    cells = sorted(set(records.labels), reverse=True)
    if len(label_columns := records.columns.label_columns) > 1:  # a column names its label even if no record has it
        cells = parse_labels(label_columns, records.columns.label_map, multi_label).tolist()
    names = {normalize_label(name): name for cell in cells for name in (split_labels(cell) if multi_label else [cell])}
    labels = list(names.values())
    if len(labels) < 2:
        raise DataError(f"{records.source} has one label only. List all of the study's labels with --labels.")
    if len(labels) > max(20, len(records) / 2):
        raise DataError(
            f"{records.source} has {len(labels)} different labels in {len(records)} rows, which looks like a column of "
            "ids or free text. Name the column of diagnoses with --label, or list the labels with --labels."
        )
    return labels


def are_images_small(images: Sequence[Any] | Any) -> bool:
    """Return whether no side exceeds `MAX_SMALL_IMAGE_SIDE`, in about `IMAGE_SAMPLE_COUNT` evenly spaced `images`."""
    sample = images[:: max(1, len(images) // IMAGE_SAMPLE_COUNT)]
    return all(read_longest_side(image) <= MAX_SMALL_IMAGE_SIDE for image in sample)


def _build_report_spec(records: Records, model: str | None, prompt: str | None) -> ReportSpec:
    if records.images is None:
        raise DataError(f"{records.source} has no images to report on. Name their column with --image.")
    if records.columns.text:
        raise ConfigurationError(
            "A study's text is notes or generated reports. Leave out --text, or --reports and --prompt."
        )
    return build_report_spec(
        model, prompt, tiny=are_images_small(records.images), served=ServerConfig.resolve() is not None
    )
