"""The study: the immutable, validated configuration that all sites agree on, and its fingerprints."""

import base64
import hashlib
import json
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from wardround.errors import ConfigurationError, FileFormatError
from wardround.storage import PathLike, read_bytes

STUDY_FORMAT = 2
FEATURE_VERSION: Final = 2
DEFAULT_METHOD = "closed-form"
DEFAULT_IMAGE_ENCODER = "facebook/dinov2-small"
DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_REPORT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LABEL_SEPARATOR = "|"
MAX_EPSILON = 100.0
MAX_EXTRA_INPUTS = 6  # each optional input doubles the number of presence patterns
RESERVED_INPUT_NAMES = ("image", "text", "note", "words")  # the built-in inputs and their blocks

PrivacyLevel = Literal["private", "masked", "open"]
Modality = Literal["image", "text"]  # the inputs that have a pretrained encoder
SiteName = Annotated[str, StringConstraints(pattern=r"^[^\p{C}\s]([^\p{C}]{0,62}[^\p{C}\s])?$")]


class FrozenConfig(BaseModel):
    """Immutable settings that are validated on construction. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __hash__(self) -> int:  # pydantic's default cannot hash a dict field
        return hash(encode_canonical_json(self.model_dump(mode="json")))


class EncoderSpec(FrozenConfig):
    """A pretrained encoder.

    Attributes:
        kind: The input's key in the encoder registry.
        encoder: A transformers model, by hub name or directory.
        weights: The SHA-256 that pins the model's files.
        feature_version: Version 2, which `init` writes, follows the model's own image processor and token layout.
            Version 1 reads only a mean and a standard deviation, and takes token 0 as the class token.
    """

    kind: ClassVar[str]

    encoder: str
    weights: str | None = None
    feature_version: Literal[1, 2] = Field(default=1, exclude_if=lambda version: version == 1)

    @property
    def uses_processor_file(self) -> bool:
        """Whether features depend on processor_config.json, which `weights` then covers."""
        return False


class ImageSpec(EncoderSpec):
    """The `[image]` section. `size` is the side length in pixels of the encoder's input."""

    kind: ClassVar[str] = "image"

    encoder: str = DEFAULT_IMAGE_ENCODER
    size: int = Field(default=224, ge=16, le=1024)

    @property
    def uses_processor_file(self) -> bool:
        return self.feature_version > 1


class ReportSpec(FrozenConfig):
    """How a vision-language model generates a report for each image, which it reads at `size` pixels per side.

    A `served` model runs on each site's own server. The server's address and API key are never part of a study.
    """

    model: str = Field(min_length=1)
    prompt: str
    max_tokens: int = Field(default=64, ge=1, le=4096)
    size: int = Field(default=512, ge=64, le=2048)
    served: bool = False
    weights: str | None = None

    @model_validator(mode="after")
    def _check_prompt_and_weights(self) -> Self:
        if is_bare_name(self.prompt):
            raise ValueError("write the prompt out as a sentence; only --prompt takes the name of a built-in one")
        if self.served and self.weights:
            raise ValueError("a server's weights cannot be checked, so a served model has no `weights`")
        return self


class TextSpec(EncoderSpec):
    """The `[text]` section.

    Attributes:
        fields: The names of the parts of a note that is composed from several columns.
        mask: Remove label names and their `synonyms` from notes. Generated reports are not masked.
        reports: If set, generated reports replace the notes.
    """

    kind: ClassVar[str] = "text"

    encoder: str = DEFAULT_TEXT_ENCODER
    fields: tuple[str, ...] = ()
    mask: bool = True
    synonyms: dict[str, tuple[str, ...]] = {}
    reports: ReportSpec | None = Field(default=None, exclude_if=lambda reports: reports is None)

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if self.fields and self.reports:
            raise ValueError("the text comes from `fields` or from `reports`, not from both")
        return self


class ExtensibleSpec(FrozenConfig):
    """A section whose undeclared keys are `settings`, which the component that it names validates."""

    model_config = ConfigDict(extra="allow")

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class InputSpec(ExtensibleSpec):
    """An `[extra_inputs.NAME]` section: an input that the registered encoder `kind` computes from table `columns`."""

    kind: str
    columns: tuple[str, ...] = Field(min_length=1)


class MethodSpec(ExtensibleSpec):
    """The `[method]` section."""

    name: str = DEFAULT_METHOD


class Privacy(FrozenConfig):
    """The privacy level and, at `private`, the whole study's budget for each patient at each site."""

    level: PrivacyLevel = "private"
    epsilon: float = Field(default=4.0, ge=0.01, le=MAX_EPSILON)
    delta: float = Field(default=1e-5, ge=1e-12, le=1e-3)

    def __str__(self) -> str:
        return f"private (ε = {self.epsilon:g}, δ = {self.delta:g})" if self.level == "private" else self.level


class Columns(FrozenConfig):
    """One site's column names. A column that is `None` or `()` is detected by its conventional name.

    Attributes:
        label: One column of label names, or a tuple with one 0/1 indicator column per label.
        uncertain: How an indicator of -1 is read.
        one_row_per_patient: Declares each row without an id a distinct patient. It is never taken from a study.
        label_map: Maps the site's spellings to the study's labels.
    """

    image: str | None = None
    label: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    uncertain: Literal["present", "absent"] | None = Field(default=None, exclude_if=lambda choice: choice is None)
    text: tuple[str, ...] = ()
    patient: str | None = None
    one_row_per_patient: bool = Field(default=False, exclude_if=lambda is_declared: not is_declared)
    split: str | None = None
    site: str | None = None
    label_map: dict[str, str] = {}

    @property
    def label_columns(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label or ()

    @property
    def has_indicators(self) -> bool:
        """Whether the label columns hold 0/1 indicators rather than label names."""
        return len(self.label_columns) > 1 or self.uncertain is not None

    @property
    def column_names(self) -> list[str]:
        names = (self.image, *self.label_columns, *self.text, self.patient, self.split, self.site)
        return [name for name in names if name]

    @classmethod
    def from_keywords(
        cls,
        text: str | Iterable[str] | None = None,
        label_map: Mapping[Any, Any] | Iterable[str] | None = None,
        label: str | Iterable[str] | None = None,
        **others: Any,
    ) -> Self:
        """Validate a caller's keywords, where `text` and `label` each name one column or several."""
        if isinstance(label, Iterable) and not isinstance(label, str):
            names = tuple(label)
            label = names[0] if len(names) == 1 else names or None
        fields = {"text": (text,) if isinstance(text, str) else tuple(text or ()), "label": label, **others}
        fields["label_map"] = dict(parse_pairs(label_map, "--label-map", "LOCAL=STUDY"))
        return validate_config(cls, fields, "The call")


class PublicBasis(FrozenConfig):
    """A `[public_data.INPUT]` section: the coordinates that public records give one input at the `private` level.

    Attributes:
        records: The number of public records.
        weights: The `weights` of the encoder that encoded them.
        sha256: The digest of the decoded `tensors`. It stands for them in fingerprints.
        tensors: A safetensors file in base64, which `encoders.public_basis` writes and validates.
    """

    records: int = Field(ge=1)
    weights: str | None = None
    sha256: str
    tensors: str = Field(repr=False)

    @model_validator(mode="after")
    def _check_digest(self) -> Self:
        with suppress(ValueError):
            if hashlib.sha256(self.decode_tensors()).hexdigest() == self.sha256:
                return self
        raise ValueError("`tensors` does not match `sha256`, so the file is damaged or cut short; ask for it again")

    def decode_tensors(self) -> bytes:
        """Return the content of the safetensors file."""
        return base64.b64decode(self.tensors)


class Enrollment(FrozenConfig):
    """A site's card: its public keys and noisy enrollment sums, signed and bound to one protocol. Bytes are base64."""

    format: Literal[1] = 1
    name: SiteName
    protocol: str
    signing_key: str
    masking_key: str
    sums: dict[str, str] = {}
    noise: dict[str, float] = {}
    signature: str


class Study(FrozenConfig):
    """The labels, inputs, method, privacy level and roster that all sites agree on.

    Attributes:
        format: Selects the rules by which the study is read. A file without the key has format 1, and new studies get
            `STUDY_FORMAT`.
        multi_label: Whether a record may have several labels.
        hold_out: The fraction of patients that a site holds out for evaluation if its data has no split column.
        extra_inputs: The inputs other than `image` and `text`, by name.
        columns: Default column names. They are not part of any fingerprint.
        public_data: The basis of each input that has one, by name.
    """

    format: Literal[1, 2] = 1
    id: str = ""
    labels: tuple[Annotated[str, StringConstraints(min_length=1)], ...] = Field(min_length=2)
    multi_label: bool = False
    hold_out: float = Field(default=0.0, ge=0, le=0.9)
    seed: int = Field(default=0, ge=0)
    image: ImageSpec | None = None
    text: TextSpec | None = None
    extra_inputs: dict[str, InputSpec] = Field(
        default={}, max_length=MAX_EXTRA_INPUTS, exclude_if=lambda specs: not specs
    )
    method: MethodSpec = MethodSpec()
    privacy: Privacy = Privacy()
    columns: Columns = Columns()
    public_data: dict[str, PublicBasis] = Field(default={}, exclude_if=lambda bases: not bases)
    roster: tuple[Enrollment, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _normalize_unicode(cls, fields: Any) -> Any:
        # Format 1 fingerprints cover the text as it was written.
        return _normalize_strings(fields) if isinstance(fields, dict) and fields.get("format", 1) != 1 else fields

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.encoders:
            raise ValueError("a study needs an [image] section, a [text] section or both")
        for name, spec in self.extra_inputs.items():
            if name in RESERVED_INPUT_NAMES or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
                raise ValueError(f"extra_inputs.{name}: use a lowercase identifier other than {RESERVED_INPUT_NAMES}")
            if spec.kind in (ImageSpec.kind, TextSpec.kind):
                raise ValueError(f"extra_inputs.{name} has the kind {spec.kind!r}; use the [{spec.kind}] section")
        labels = set(map(normalize_label, self.labels))
        if len(labels) < len(self.labels):
            raise ValueError("two labels are the same, or differ only in letter case or spaces")
        if self.multi_label and any(LABEL_SEPARATOR in label for label in self.labels):
            raise ValueError(f"`{LABEL_SEPARATOR}` separates a record's labels, so a label's name must not contain it")
        if self.text and (unknown := [name for name in self.text.synonyms if normalize_label(name) not in labels]):
            raise ValueError(f"text.synonyms has an entry for {unknown[0]!r}, which is not one of the labels")
        if len({normalize_label(enrollment.name) for enrollment in self.roster}) < len(self.roster):
            raise ValueError("two sites on the roster have the same name")
        return self

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read and validate the study file at `path`."""
        try:
            fields = tomllib.loads(read_bytes(path, "study").decode("utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise FileFormatError(f"{path} is not a study file in UTF-8 TOML: {error}. Correct it.") from None
        check_format(fields.get("format"), STUDY_FORMAT, path)
        return validate_config(cls, fields, str(path))

    def replace(self, **fields: Any) -> Self:
        """Return a validated copy with `fields` replaced."""
        return validate_config(type(self), {**dict(self), **fields}, "The study")

    @property
    def encoders(self) -> dict[Modality, EncoderSpec]:
        """The inputs that have a pretrained encoder, whose weights are pinned."""
        specs: dict[Modality, EncoderSpec | None] = {"image": self.image, "text": self.text}
        return {name: spec for name, spec in specs.items() if spec}

    @property
    def inputs(self) -> dict[str, EncoderSpec | InputSpec]:
        """Every input by name: `image`, `text`, then `extra_inputs` sorted by name, as fingerprints sort them."""
        return dict([*self.encoders.items(), *sorted(self.extra_inputs.items())])

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(self.inputs)

    @property
    def reports(self) -> ReportSpec | None:
        return self.text.reports if self.text else None

    @property
    def site_names(self) -> tuple[str, ...]:
        return tuple(sorted(enrollment.name for enrollment in self.roster))

    def resolve_site_name(self, name: str) -> str:
        """Validate a site name and return the study's spelling of it, whether its accents are composed or not."""
        composed = unicodedata.normalize("NFC", name)
        check_site_name(composed)
        on_roster = (site for site in self.site_names if unicodedata.normalize("NFC", site) == composed)
        return next(on_roster, composed if self.format >= 2 else name)  # ledgers hold format 1 names as typed

    @property
    def protocol_fingerprint(self) -> str:
        """The digest of everything but `columns` and `roster`. Enrollments are bound to it."""
        # Defaults are excluded, so that a setting added by a later release changes no fingerprint.
        excluded: dict[str, Any] = {"columns": True, "roster": True, "public_data": {"__all__": {"tensors"}}}
        fields = self.model_dump(mode="json", exclude=excluded, exclude_defaults=True)
        for name, spec in self.encoders.items():
            if spec.weights:  # pinned weights may be in a different directory at each site
                fields[name].pop("encoder", None)
        if self.reports and self.reports.weights:
            fields["text"]["reports"].pop("model")
        return compute_json_digest(fields)

    @property
    def fingerprint(self) -> str:
        """The digest of the protocol and the roster. Updates are bound to it."""
        enrollments = (enrollment.model_dump(mode="json", exclude_defaults=True) for enrollment in self.roster)
        return compute_json_digest([self.protocol_fingerprint, sorted(map(compute_json_digest, enrollments))])


def normalize_label(label: str) -> str:
    """Return a comparison key for a label or name, which ignores letter case, extra spaces and Unicode composition."""
    return unicodedata.normalize("NFC", " ".join(label.split()).casefold())


def _normalize_strings(value: Any) -> Any:
    """Convert the keys and strings of a parsed document to NFC, except paths, which a file system compares bytewise."""
    if isinstance(value, dict):
        return {
            _normalize_strings(key): item if key in ("encoder", "model") else _normalize_strings(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(map(_normalize_strings, value))
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def parse_pairs(items: Mapping[Any, Any] | Iterable[str] | None, option: str, syntax: str) -> list[tuple[str, str]]:
    """Parse a repeatable key-value option.

    Args:
        items: A mapping, or strings of the form "key=value".
        option: The option's name, for the error message.
        syntax: The expected form, for the error message.

    Returns:
        The (key, value) pairs, in order.
    """
    if isinstance(items, Mapping):
        return [(str(key), str(value)) for key, value in items.items()]
    pairs = []
    for item in [items] if isinstance(items, str) else items or ():
        key, separator, value = item.rpartition("=")
        if not (separator and key.strip() and value.strip()):
            raise ConfigurationError(f"{option} {item} cannot be read. Write {syntax}.")
        pairs.append((key.strip(), value.strip()))
    return pairs


def is_bare_name(prompt: str) -> bool:
    """Return whether `prompt` is empty, a single word or a path, and so probably a name rather than an instruction."""
    return bool(re.fullmatch(r"[\w./\\:~-]*", prompt.strip(), re.ASCII))


class _SiteNameConfig(FrozenConfig):
    name: SiteName


def check_site_name(name: str) -> None:
    """Raise unless `name` has 1 to 64 printable characters, with no space at either end."""
    validate_config(_SiteNameConfig, {"name": name}, "The site's name")


def encode_canonical_json(value: object) -> bytes:
    """Return JSON that is identical on every machine, for hashing and signing."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def compute_json_digest(value: object) -> str:
    """Return the hexadecimal SHA-256 of the canonical JSON of `value`."""
    return hashlib.sha256(encode_canonical_json(value)).hexdigest()


def format_fingerprint(fingerprint: str) -> str:
    """Return the first 96 bits of `fingerprint` in groups of four digits, for comparison by telephone."""
    return "-".join(fingerprint[start : start + 4] for start in range(0, 24, 4))


def check_format(version: object, max_version: int, source: object) -> None:
    """Reject a file `source` whose format `version` is from a later release."""
    if isinstance(version, int) and version > max_version:
        raise FileFormatError(f"{source} has format {version}, from a newer wardround. Upgrade wardround to open it.")


def validate_config[ConfigT: BaseModel](config_class: type[ConfigT], fields: object, source: str) -> ConfigT:
    """Return `config_class` built from `fields`, or raise an error that names `source` and every invalid key."""
    try:
        return config_class.model_validate(fields)
    except ValidationError as error:
        problems = "".join(f"\n  {_format_validation_error(problem)}" for problem in error.errors())
        raise ConfigurationError(f"{source} is not valid. Correct this:{problems}") from None


def _format_validation_error(problem: Any) -> str:
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            reason = "there is no such setting; check its spelling"
        case "string_pattern_mismatch":
            reason = (
                f"{value!r} has {len(value)} characters; use 1 to 64 printable characters, with no space at either end"
            )
        case _:
            reason = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {reason}" if key else reason
