"""Writing the offline bundle that `wardround.encoders.offline_bundle` reads."""

from collections.abc import Sequence
from pathlib import Path

from wardround.captioning.configuration import CHAT_FILES, build_report_spec, compute_model_digest, get_model_directory
from wardround.encoders.offline_bundle import BundleIndex, add_to_bundle
from wardround.encoders.weights import compute_weights_digest, list_encoder_files
from wardround.outputs.directories import ENCODERS_LAYOUT, check_output_directory, replace_output_directory
from wardround.storage import ENCODER_INDEX_FILE, write_text
from wardround.study import DEFAULT_IMAGE_ENCODER, DEFAULT_TEXT_ENCODER, FEATURE_VERSION, EncoderSpec, Study


def write_encoder_bundle(
    directory: Path, study: Study | None, extra_encoders: Sequence[str], report_model: str | None
) -> None:
    """Download encoders and report models, and copy them to `directory`.

    Args:
        directory: An output directory that passed `check_output_directory`.
        study: Its encoders and local report model are bundled. With None, the default encoders are.
        extra_encoders: The hub names or directories of further encoders.
        report_model: A further vision-language model.
    """
    names = [*([] if study else [DEFAULT_IMAGE_ENCODER, DEFAULT_TEXT_ENCODER]), *extra_encoders]
    specs = list(study.encoders.values()) if study else []
    specs += [EncoderSpec(encoder=name, feature_version=FEATURE_VERSION) for name in names]
    sources = {spec.encoder: (compute_weights_digest(spec), list(list_encoder_files(spec))) for spec in specs}

    report_specs = [study.reports] if study and study.reports and not study.reports.served else []
    report_specs += [build_report_spec(report_model, None, tiny=False, served=False)] if report_model else []
    for report_spec in report_specs:
        compute_model_digest(report_spec)  # raises if the files differ from the pinned ones
        model_directory = get_model_directory(report_spec)
        spec = EncoderSpec(encoder=str(model_directory))
        chat_files = [model_directory / name for name in CHAT_FILES if (model_directory / name).is_file()]
        sources[report_spec.model] = compute_weights_digest(spec), [*list_encoder_files(spec), *chat_files]

    source_files = [file for _, files in sources.values() for file in files]
    check_output_directory(directory, ENCODERS_LAYOUT, overwrite=True, inputs=source_files)
    with replace_output_directory(directory, ENCODERS_LAYOUT) as staging_directory:
        entries = {name: add_to_bundle(staging_directory, name, *source) for name, source in sources.items()}
        write_text(
            staging_directory / ENCODER_INDEX_FILE, BundleIndex(encoders=entries).model_dump_json(indent=2) + "\n"
        )
