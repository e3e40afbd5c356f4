"""Arguments and options that several commands share."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from typer import Argument, Option

from wardround.cli.parsing import OptionGroup
from wardround.errors import ConfigurationError

_COLUMNS, _ENCODERS, _REPORTS = "Columns (usual names are found without these)", "Encoders", "Generated reports"

Data = Annotated[
    Path, Argument(description="A table (CSV, XLSX, Parquet), an image directory, or a MedMNIST file or name.")
]
Model = Annotated[Path, Argument(description="A model's directory.")]
Study = Annotated[Path, Option(description="The study file.")]
Name = Annotated[str, Option(description="This site's name in the study.")]
OutputFile = Annotated[Path, Option(description="The file to write.")]
OutputDirectory = Annotated[Path, Option(description="The directory to write.")]
Yes = Annotated[bool, Option("--yes", description="Approve without being asked.")]
Overwrite = Annotated[bool, Option("--overwrite", description="Replace the output if it exists.")]
Json = Annotated[bool, Option("--json", description="Print JSON.")]
PrivacyLevel = Literal["private", "masked", "open"]
Epsilon = Annotated[float | None, Option(description="The budget per patient at the private level.", show_default="4")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", description="A setting of the method. Repeatable.")
]
Without = Annotated[list[str] | None, Option(metavar="SITE", description="Continue without this site. Repeatable.")]
MultiLabel = Annotated[
    bool | None,
    Option("--multi-label/--one-label", description="Several labels to a record.", show_default="if any has a|b"),
]
Label = Annotated[
    list[str] | None,
    Option(description="The diagnosis. Repeat it for one 0/1 column per label.", rich_help_panel=_COLUMNS),
]
Uncertain = Annotated[
    Literal["present", "absent"] | None,
    Option(description="How to read -1 in a 0/1 label column.", rich_help_panel=_COLUMNS),
]
Prompt = Annotated[
    str | None,
    Option(
        description="Your own words, or general, blood, skin, chest, fundus; add -describe to the last four to ask "
        "no class.",
        show_default="general",
        rich_help_panel=_REPORTS,
    ),
]


class DataFlags(TypedDict, total=False):
    """The options for `wardround.data.options.DataKeywords`."""

    image: Annotated[str, Option(description="Image paths or ids.", rich_help_panel=_COLUMNS)]
    label: Label
    uncertain: Uncertain
    label_map: Annotated[
        list[str],
        Option(
            metavar="LOCAL=STUDY",
            description="This site's spelling of a study label. Repeatable.",
            rich_help_panel=_COLUMNS,
        ),
    ]
    text: Annotated[
        list[str], Option(description="A note or a short fact. Repeatable; '' for none.", rich_help_panel=_COLUMNS)
    ]
    patient: Annotated[str, Option(description="The patient's id.", rich_help_panel=_COLUMNS)]
    one_row_per_patient: Annotated[
        bool,
        Option(
            "--one-row-per-patient",
            description="Each row without an id is a different patient.",
            rich_help_panel=_COLUMNS,
        ),
    ]
    split: Annotated[str, Option(description="train, val or test. Test rows never train.", rich_help_panel=_COLUMNS)]
    site: Annotated[str, Option(description="Each row's real site.", rich_help_panel=_COLUMNS)]
    image_root: Annotated[Path, Option(description="The base of relative image paths.", rich_help_panel=_COLUMNS)]
    skip_bad_rows: Annotated[
        bool, Option("--skip-bad-rows", description="Leave out rows that the checks refuse, and count them.")
    ]


class EncoderFlags(TypedDict, total=False):
    """The options that select a study's encoders, or locate those of a model."""

    image_encoder: Annotated[
        str, Option(description="A transformers model: name or directory.", rich_help_panel=_ENCODERS)
    ]
    text_encoder: Annotated[
        str, Option(description="A transformers model: name or directory.", rich_help_panel=_ENCODERS)
    ]


class StudyFlags(EncoderFlags, total=False):
    """The options for `wardround.federation.study_builder.StudyOptions`."""

    multi_label: MultiLabel
    mask: Annotated[
        bool, Option("--mask/--no-mask", description="Take words that name a label out of notes.", show_default="mask")
    ]
    synonyms: Annotated[
        list[str], Option("--synonym", metavar="LABEL=WORD", description="Another word to mask. Repeatable.")
    ]
    image_size: Annotated[int, Option(description="The side that images are resized to.", rich_help_panel=_ENCODERS)]
    reports: Annotated[
        str,
        Option(
            metavar="MODEL",
            description="Use this vision-language model's reports as the text.",
            rich_help_panel=_REPORTS,
        ),
    ]
    prompt: Prompt


PublicData = Annotated[
    str | None,
    Option(metavar="DATA", description="A few hundred public images or notes, which improve a private model."),
]
LocalDataGroup = Annotated[DataFlags, OptionGroup(omitted=("one_row_per_patient", "site"))]
ReleaseDataGroup = Annotated[DataFlags, OptionGroup(omitted=("site",))]
EncoderGroup = Annotated[EncoderFlags, OptionGroup()]
StudyGroup = Annotated[StudyFlags, OptionGroup()]


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    """Parse the KEY=VALUE pairs of `--set`. A VALUE that is not valid TOML is a string."""
    settings = {}
    for pair in pairs or ():
        key, separator, value = pair.partition("=")
        if not separator:
            raise ConfigurationError(f"--set {pair} has no value. Write KEY=VALUE.")
        try:
            settings[key] = tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = value
    return settings
