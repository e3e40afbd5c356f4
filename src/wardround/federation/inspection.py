"""Descriptions of the files that the parties exchange. Neither encoders nor data are loaded."""

from pathlib import Path
from typing import Any

from wardround.errors import FileFormatError
from wardround.serialization import FORMAT_VERSIONS, TensorFile
from wardround.storage import MODEL_FILE
from wardround.study import Study, format_fingerprint, validate_config

MAX_LISTED_TENSORS = 12


def describe_file(path: Path) -> dict[str, Any]:
    """Detect the kind of the file or model directory `path`, check its integrity, and describe its content."""
    file_path = path / MODEL_FILE if path.is_dir() else path
    if not file_path.is_file():
        raise FileFormatError(f"There is no file or model at {path}. Check the path.")
    with file_path.open("rb") as file:
        prefix = file.read(1024)
    if b"\0" in prefix[:8] or len(prefix) < 8:  # safetensors starts with its header's length as a uint64
        return _describe_tensor_file(TensorFile.read(file_path)) | {"bytes": file_path.stat().st_size}
    if not prefix.lstrip().startswith(b"{"):
        return _describe_study(Study.load(file_path))
    return _describe_withdrawal(file_path) if b'"from_round"' in prefix else _describe_enrollment(file_path)


def _describe_study(study: Study) -> dict[str, Any]:
    roster = {}
    if study.roster:  # `wardround.privacy` loads cryptography, which is slow to import
        from wardround.privacy.enrollment import format_enrollment_fingerprint

        roster = {enrollment.name: format_enrollment_fingerprint(enrollment) for enrollment in study.roster}
    return {
        "kind": "study",
        **_describe_settings(study),
        "roster": roster,
        "protocol_fingerprint": format_fingerprint(study.protocol_fingerprint),
        "fingerprint": format_fingerprint(study.fingerprint),
    }


def _describe_settings(study: Study) -> dict[str, Any]:
    inputs = {name: spec.model_dump(mode="json") for name, spec in study.inputs.items()}
    if study.public_data:
        inputs["public_data"] = {
            name: basis.model_dump(include={"records", "sha256"}) for name, basis in study.public_data.items()
        }
    return {"labels": list(study.labels), "method": study.method.model_dump(), "privacy": str(study.privacy), **inputs}


def _describe_withdrawal(path: Path) -> dict[str, Any]:
    from wardround.privacy.withdrawal import Withdrawal

    withdrawal = Withdrawal.read(path)
    study = format_fingerprint(withdrawal.study)
    return {"kind": "withdrawal", "site": withdrawal.site, "from_round": withdrawal.from_round, "study": study}


def _describe_enrollment(path: Path) -> dict[str, Any]:
    from wardround.privacy.enrollment import (
        check_enrollment_integrity,
        decode_enrollment_sums,
        format_enrollment_fingerprint,
        read_enrollment,
    )

    enrollment = read_enrollment(path)
    check_enrollment_integrity(enrollment)
    sums = {
        name: f"{len(values):,} numbers, noise {enrollment.noise[name]:.3g}"
        for name, values in decode_enrollment_sums(enrollment).items()
    }
    return {
        "kind": "card",
        "site": enrollment.name,
        "fingerprint": format_enrollment_fingerprint(enrollment),
        "protocol_fingerprint": format_fingerprint(enrollment.protocol),
        "holds": {"keys": "two public keys", **sums},
    }


def _describe_tensor_file(file: TensorFile) -> dict[str, Any]:
    fields = dict(file.header)
    if file.kind == "model":
        fields.pop("config")
        fields = _describe_settings(validate_config(Study, fields.pop("study"), "The model's study")) | fields
        fields["sharing"] = "may be shared" if fields["shareable"] else "not for sharing: it must stay at its site"
        fields["calibration"] = _describe_calibration(fields["labels"], fields.pop("calibration", None))
        fields["evaluation"] = _describe_evaluation(fields.pop("evaluation", None))
    if file.kind in ("update", "evaluation"):
        fields |= fields.pop("terms")
        fields["signed"] = bool(file.signature)
    if file.kind == "evaluation":
        fields["model"] = format_fingerprint(fields.pop("state"))
        fields["holds_a_copy_of_the_model"] = "model" in file.tensors
    if "study" in fields:
        fields["study"] = format_fingerprint(fields["study"])
    listed_tensors = sorted(file.tensors.items())[:MAX_LISTED_TENSORS]
    tensors = {name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in listed_tensors}
    if omitted_count := len(file.tensors) - len(tensors):
        tensors["…"] = f"{omitted_count} more"
    return {"kind": file.kind, "format": FORMAT_VERSIONS[file.kind], **fields, "tensors": tensors}


def _describe_calibration(labels: list[str], calibration: dict[str, Any] | None) -> dict[str, Any] | None:
    if not calibration:
        return None
    sets = calibration["sets"]
    return {
        "temperature": calibration["temperature"],
        "sets": sets and sets | {"thresholds": dict(zip(labels, sets["thresholds"], strict=True))},
        "flags_unfamiliar_images": calibration["least_familiar"] is not None,
    }


def _describe_evaluation(evaluation: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the overall metrics without their intervals. The model's results.json has the rest."""
    if not evaluation:
        return None
    scores = evaluation["scores"]
    metrics = {
        name: f"undefined ({metric['reason']})" if metric["value"] is None else metric["value"]
        for name, metric in scores.items()
        if isinstance(metric, dict) and "reason" in metric
    }
    return {"sites": evaluation["sites"], "privacy": evaluation["privacy"], "patients": scores["patients"], **metrics}
