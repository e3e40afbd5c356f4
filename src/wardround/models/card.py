"""The Markdown model card: what the recipient of a model should know before using it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from wardround.encoders.hub import get_public_name
from wardround.models.header import ModelHeader
from wardround.study import format_fingerprint
from wardround.terminal import escape_control_characters

OVERALL_METRIC_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro-F1",
    "auroc": "AUROC",
    "calibration_error": "Calibration error, before calibration",
}
LABEL_METRIC_TITLES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "Positive predictive value"}
PRIVACY_GUARANTEES = {
    "private": "Noise limits what the model can tell about any one training patient.",
    "masked": "No noise was added, so the model promises nothing about a single training patient.",
    "open": "No noise was added, so the model promises nothing about a single training patient.",
}


def render_model_card(header: ModelHeader, checksum: str) -> str:
    """Return the Markdown card of the model with this `header` and `checksum`."""
    sections = {
        "What it does": _describe_purpose(header),
        "How it was trained": _describe_training(header, checksum),
        "How well it works": _describe_scores(header.evaluation),
        "Limits": (f"- {limit}" for limit in _list_limits(header)),
    }
    preamble = (
        "# Model card\n\n**This model is for research. It is not a medical device,** and must not decide a patient's "
        "diagnosis or care.\n"
    )
    return preamble + "".join(f"\n## {title}\n\n" + "\n".join(lines) + "\n" for title, lines in sections.items())


def _describe_purpose(header: ModelHeader) -> Iterator[str]:
    study = header.study
    text = "a report generated from it" if study.reports else "a clinical note"
    inputs = ["an image"] * bool(study.image or study.reports) + [text] * bool(study.text)
    inputs += map(_escape_markdown, study.extra_inputs)
    quantifier = "any" if study.multi_label else "one"
    yield f"From {' and '.join(inputs)}, it gives {quantifier} of these labels: {_format_names(study.labels)}."
    yield "\n```sh\nwardround predict MODEL DATA --out predictions.csv\nwardround explain MODEL DATA\n```"


def _describe_training(header: ModelHeader, checksum: str) -> Iterator[str]:
    study = header.study
    settings = "".join(f", {name} = {value}" for name, value in study.method.settings.items())
    yield f"- Method: {_escape_markdown(study.method.name + settings)}"
    yield f"- Sites: {_format_names(header.sites)}"
    if header.shareable:
        yield f"- Privacy: {study.privacy}. {PRIVACY_GUARANTEES[study.privacy.level]}"
    elif header.simulated:
        yield (
            "- Privacy: **none is promised, so do not share this model.** It comes from a simulation of a private "
            "study: exact counts and scores were written beside it, and no ledger accounts for its budget. For a "
            "model to share, run the study with `wardround enroll` and `wardround contribute`."
        )
    else:
        yield "- Privacy: **it holds one site's records without noise, and must stay at that site.**"
    for modality, spec in study.encoders.items():
        encoder = _escape_markdown(get_public_name(spec.encoder))
        yield f"- {modality.capitalize()} encoder: {encoder}, whose own licence applies"
    study_fingerprint = format_fingerprint(study.protocol_fingerprint)
    yield f"- Fingerprints: study {study_fingerprint}, model {format_fingerprint(checksum)}"


def _describe_scores(evaluation: dict[str, Any] | None) -> Iterator[str]:
    if not evaluation:
        yield "This model carries no evaluation. Score it on your own held-out patients with `wardround evaluate`."
        return
    scores = evaluation["scores"]
    noise = " The figures carry privacy noise." * scores["noisy"]
    approximately = "about " * scores["noisy"]
    yield f"On {approximately}{scores['patients']:,} held-out patients, with 95% intervals.{noise}\n"
    overall = {title: scores[name] for name, title in OVERALL_METRIC_TITLES.items()}
    overall["Calibration error, after"] = evaluation["calibrated_error"]
    overall["Label sets that hold the true label"] = evaluation["sets"] and evaluation["sets"]["coverage"]
    yield from _format_table(
        ["Measure", "Value"], ([title, _format_metric(metric)] for title, metric in overall.items() if metric)
    )
    yield ""
    yield from _format_table(
        ["Label", "Cases", *LABEL_METRIC_TITLES.values()],
        (
            [
                _escape_markdown(label),
                f"{approximately}{label_scores['cases']:,}",
                *(_format_metric(label_scores[name]) for name in LABEL_METRIC_TITLES),
            ]
            for label, label_scores in scores["labels"].items()
        ),
    )


def _list_limits(header: ModelHeader) -> Iterator[str]:
    study, calibration = header.study, header.calibration
    yield "It knows only its labels, and gives them to any other condition too."
    yield "It may do worse on other scanners, populations or mixes of labels. Evaluate it at each new site."
    if header.drowned:
        yield f"**Privacy noise has drowned {_format_names(header.drowned)}.** Do not rely on it for these labels."
    if study.reports:
        caption_model = _escape_markdown(get_public_name(study.reports.model))
        yield f"Its text is generated by {caption_model}, and can be wrong however fluent."
    elif study.text and not study.text.mask:
        yield "Words that name a label are left in the notes, so it may have learnt to read the answer."
    if not calibration:
        yield "It is not calibrated, so its probabilities are not risks."
        return
    if calibration.sets:
        rare = [label for label in study.labels if label not in calibration.sets.assured]
        unassured = _format_names(rare) if calibration.sets.assured else "any one label"
        caveat = f". There were too few cases to promise that for {unassured} alone" * bool(rare)
        yield f"Its label sets should hold the true label {calibration.sets.coverage:.0%} of the time{caveat}."
    if study.image:
        has_detector = calibration.least_familiar is not None
        yield (
            "It flags a very unusual image, but can miss a slight shift."
            if has_detector
            else "It flags no unusual image."
        )


def _format_table(columns: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    for cells in (columns, ["---"] * len(columns), *rows):
        yield f"| {' | '.join(cells)} |"


def _format_metric(metric: dict[str, Any]) -> str:
    if metric["value"] is None:
        return f"undefined: {_escape_markdown(metric['reason'])}"
    return "{value:.3f} ({low:.3f} to {high:.3f})".format_map(metric)


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(map(_escape_markdown, names))


def _escape_markdown(text: str) -> str:
    """Escape a user's `text`, so that neither a Markdown viewer nor a terminal interprets it."""
    return re.sub(r"[\\`*_\[\]<>|&~$]|:(?=//)", r"\\\g<0>", escape_control_characters(" ".join(text.split())))
