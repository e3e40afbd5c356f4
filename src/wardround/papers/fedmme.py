"""FedMME's experiments, with the values that its tables publish. Each data set has its own, since --data names one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from wardround.captioning.configuration import SMALL_IMAGE_REPORT_SIZE
from wardround.captioning.prompts import PROMPT_TEMPLATES, PROMPTS
from wardround.encoders.builtin import BUILTIN_ENCODER
from wardround.methods.registry import FEDMME_ENCODERS
from wardround.papers.experiment import Experiment, Protocol, PublicCorpus, PublishedValue, Row, Trial, ZeroShotTrial
from wardround.study import DEFAULT_METHOD, DEFAULT_REPORT_MODEL, ImageSpec, ReportSpec, TextSpec

LLAMA, GPT = "meta-llama/Llama-3.2-11B-Vision-Instruct", "gpt-4o"
SUBSTITUTE_MODELS = {LLAMA: DEFAULT_REPORT_MODEL, GPT: "HuggingFaceTB/SmolVLM-500M-Instruct"}
ALPHAS = (0.6, 0.3, 0.1)
SMALL_IMAGE_SIZE, LARGE_IMAGE_SIZE = 28, 224

# Accuracy in per cent at α 0.6, 0.3 and 0.1; in Table 2, with 5, 10 and 20 sites.
BASELINES = {"FedAvg": "fedavg", "DAFL": "dafl", "DENSE": "dense", "FedISCA": "fedisca", "FedEnsemble": "fedensemble"}
TABLE_1 = {
    "blood": [
        *((19.48, 30.51, 19.81), (17.13, 16.03, 15.11), (34.52, 30.17, 28.87)),
        *((53.61, 48.93, 53.61), (84.33, 71.03, 54.92), (87.72, 80.12, 68.11)),
    ],
    "derma": [
        *((69.23, 11.02, 66.88), (63.33, 13.64, 12.58), (64.78, 12.78, 11.37)),
        *((53.86, 16.11, 53.86), (67.23, 66.13, 67.13), (71.27, 71.27, 69.13)),
    ],
    "rsna": [
        *((70.39, 69.31, 68.55), (50.44, 48.88, 46.69), (55.04, 51.08, 47.79)),
        *((70.59, 70.39, 69.11), (83.46, 70.42, 68.76), (85.49, 87.93, 71.38)),
    ],
    "diabetic": [
        *((20.01, 19.99, 19.98), (20.03, 20.04, 20.01), (23.31, 23.22, 21.32)),
        *((26.98, 28.79, 20.97), (24.85, 25.48, 20.54), (29.81, 31.93, 21.55)),
    ],
}
TABLE_2 = [
    *((30.51, 20.22, 20.11), (16.03, 17.11, 18.29), (30.17, 31.28, 33.25)),
    *((48.93, 49.99, 52.47), (71.03, 77.17, 78.16), (80.12, 82.72, 86.23)),
]

SMALL_NETWORK: dict[str, Any] = {"stem": "small", "channels": 8, "augment": False, "rotation": 0}
SHORT_TRAINING: dict[str, Any] = {"batch_size": 16, "learning_rate": 0.02, "keep_best": False}
SHORT_DISTILLATION: dict[str, dict[str, Any]] = {
    "dafl": {"generator_width": 16, "cycles": 1, "steps": 80, "synthetic_batch": 16, "synthesis_rate": 0.02},
    "dense": {
        "generator_width": 16,
        "cycles": 10,
        "steps": 6,
        "synthetic_batch": 16,
        "synthesis_rate": 0.02,
        "student_rate": 0.02,
    },
    "fedisca": {
        "cycles": 2,
        "steps": 30,
        "synthetic_batch": 16,
        "synthesis_rate": 0.2,
        "student_rate": 0.02,
        "jitter": 2,
    },
}


@dataclass(frozen=True)
class Benchmark:
    """One of the paper's data sets. `subject` selects the prompts, and `measure` is what the paper seems to report."""

    corpus: PublicCorpus
    title: str
    subject: str
    size: int
    measure: str = "accuracy"
    rotation: int = 0

    def build_report_spec(self, model: str = LLAMA, prompt_suffix: str = "") -> ReportSpec:
        return ReportSpec(
            model=model, prompt=PROMPTS[self.subject + prompt_suffix], max_tokens=300, size=560, served=model == GPT
        )

    def build_trial(self, method: str, reports: ReportSpec | None = None, **changes: Any) -> Trial:
        if self.size == SMALL_IMAGE_SIZE:
            settings: dict[str, Any] = {"stem": "small", "own_start": True}
        else:
            settings = {"augment": True, "rotation": self.rotation, "balanced_sampler": True}
        settings |= {"recipe": "fedmme", "mixed_precision": False}
        image = ImageSpec(
            encoder=BUILTIN_ENCODER if self.size == SMALL_IMAGE_SIZE else FEDMME_ENCODERS[0], size=self.size
        )
        text = (
            TextSpec(encoder=FEDMME_ENCODERS[1], reports=reports or self.build_report_spec())
            if method == "fedmme"
            else None
        )
        return Trial(method, image, text, settings, "one-shot", self.corpus).with_changes(**changes)

    def build_zero_shot_trial(self, corpus: PublicCorpus) -> Trial:
        return ZeroShotTrial(
            DEFAULT_METHOD,
            ImageSpec(size=LARGE_IMAGE_SIZE),
            None,
            procedure="alone",
            corpus=corpus,
            subject=self.subject,
            reports=self.build_report_spec().model_dump(),
        )

    def iter_comparison_rows(self, label_prefix: str, percentages: list[float], **changes: Any) -> Iterator[Row]:
        for (name, method), percentage in zip((BASELINES | {"FedMME": "fedmme"}).items(), percentages, strict=True):
            yield Row(
                f"{label_prefix}, {name}",
                self.build_trial(method, **changes),
                **{self.measure: PublishedValue(percentage / 100)},
            )


def _build_benchmark(kind: Any, title: str, subject: str, size: int, **fields: Any) -> Benchmark:
    return Benchmark(
        PublicCorpus(kind, class_count=len(PROMPT_TEMPLATES[subject].classes)), title, subject, size, **fields
    )


BLOOD = _build_benchmark("blood", "Blood", "blood", SMALL_IMAGE_SIZE)
BENCHMARKS = (
    BLOOD,
    _build_benchmark("derma", "Derma", "skin", SMALL_IMAGE_SIZE),
    _build_benchmark("rsna", "RSNA", "chest", LARGE_IMAGE_SIZE),
    _build_benchmark("diabetic", "Diabetic", "fundus", LARGE_IMAGE_SIZE, measure="balanced_accuracy", rotation=50),
)


def reduce_trial(
    trial: Trial, training_count: int = 240, test_count: int = 120, *, description_only: bool = True
) -> Trial:
    """Scale `trial` down for a CPU. `description_only` replaces the classification prompt for generated reports."""
    assert isinstance(trial.corpus, PublicCorpus)
    trial = trial.with_changes(
        corpus=replace(trial.corpus, training_count=training_count, test_count=trial.corpus.test_count or test_count)
    )
    if isinstance(trial, ZeroShotTrial):
        return trial.with_changes(
            reports=_reduce_report_spec(ReportSpec(**trial.reports), description_only=False).model_dump()
        )
    if trial.text and trial.text.reports:
        trial = trial.with_changes(
            text=trial.text.model_copy(update={"reports": _reduce_report_spec(trial.text.reports, description_only)})
        )
    if trial.method == DEFAULT_METHOD:
        return trial
    return trial.with_changes(
        image=ImageSpec(encoder=BUILTIN_ENCODER, size=SMALL_IMAGE_SIZE),
        local_epochs=trial.settings.get("local_epochs", 100) // 5,
        text_width=trial.settings.get("text_width", 128) // 8,
        **SMALL_NETWORK | SHORT_TRAINING | SHORT_DISTILLATION.get(trial.method, {}),
    )


def _reduce_report_spec(reports: ReportSpec, description_only: bool) -> ReportSpec:
    prompts = {
        subject.classification_prompt: subject.description_prompt
        for subject in PROMPT_TEMPLATES.values()
        if description_only
    }
    prompt = prompts.get(reports.prompt, reports.prompt)
    return ReportSpec(
        model=SUBSTITUTE_MODELS[reports.model], prompt=prompt, max_tokens=32, size=SMALL_IMAGE_REPORT_SIZE
    )


REDUCED_DESCRIPTION = (
    "Reduced for a CPU: a stratified subset of {} training and {} test images. Networks read 28 px and "
    "are an eighth as wide, in ResNet-18 and in the text features alike. They train for a fifth of the epochs, in "
    "batches of 16 at a rate of 0.02, and the last epoch is sent. A distiller takes 60 to 80 steps on 16 images. "
    "The reports are generated by {}, in up to 32 tokens."
)
_build_experiment = partial(
    Experiment,
    measures=("accuracy", "balanced_accuracy"),
    seeds=(0, 1, 2),
    full=Protocol("full", f"The paper's protocol. The reports are generated by {LLAMA}."),
    reduced=Protocol(
        "reduced",
        REDUCED_DESCRIPTION.format(240, 120, "SmolVLM-256M (asked for a description only, except when scored alone)"),
        reduce_trial,
    ),
)


def _iter_table_1_rows(benchmark: Benchmark) -> Iterator[Row]:
    for alpha, *percentages in zip(ALPHAS, *TABLE_1[benchmark.corpus.kind], strict=True):
        yield from benchmark.iter_comparison_rows(f"α {alpha}", percentages, alpha=alpha)
        yield Row(
            f"α {alpha}, FedMME, class-aware vote", benchmark.build_trial("fedmme", alpha=alpha, vote="class-aware")
        )
    published = {"accuracy": PublishedValue(0.29)} if benchmark is BLOOD else {}
    yield Row("The vision-language model alone", benchmark.build_zero_shot_trial(benchmark.corpus), **published)
    # Sufficient statistics do not depend on the partition, so one α is enough.
    images = Trial(
        DEFAULT_METHOD,
        ImageSpec(size=112 if benchmark.size == SMALL_IMAGE_SIZE else LARGE_IMAGE_SIZE),
        None,
        {},
        "one-shot",
        benchmark.corpus,
    )
    yield Row("Any α, closed-form, images", images)
    yield Row(
        "Any α, closed-form, images and reports",
        images.with_changes(text=TextSpec(reports=benchmark.build_report_spec())),
    )
    yield Row(
        "Any α, closed-form, reports",
        images.with_changes(image=None, text=TextSpec(reports=benchmark.build_report_spec())),
    )


def _iter_experiments(benchmark: Benchmark) -> Iterator[Experiment]:
    name, title = f"fedmme-{benchmark.corpus.kind}", f"FedMME on {benchmark.title}"
    yield _build_experiment(name, f"{title}, Table 1: the methods at three skews", tuple(_iter_table_1_rows(benchmark)))
    yield _build_experiment(
        f"{name}-models",
        f"{title}, Figure 3: which vision-language model",
        tuple(
            Row(
                f"{ordinal} model, {prompt_name}",
                benchmark.build_trial("fedmme", benchmark.build_report_spec(model, prompt_suffix), alpha=0.3),
            )
            for ordinal, model in (("First", LLAMA), ("Second", GPT))
            for prompt_name, prompt_suffix in (("class and description", ""), ("description only", "-describe"))
        ),
        full=Protocol("full", f"The paper's protocol. The first model is {LLAMA}, the second {GPT} on your server."),
        reduced=Protocol(
            "reduced",
            REDUCED_DESCRIPTION.format(100, 60, "SmolVLM-256M (first) and SmolVLM-500M (second)"),
            partial(reduce_trial, training_count=100, test_count=60, description_only=False),
        ),
    )
    widths = (
        Row(f"Width {n}", benchmark.build_trial("fedmme", alpha=0.6, text_width=n)) for n in (32, 64, 128, 256, 512)
    )
    yield _build_experiment(f"{name}-text-width", f"{title}, Figure 4: the width of the text features", tuple(widths))
    epochs = (Row(f"{n} epochs", benchmark.build_trial("fedmme", alpha=0.6, local_epochs=n)) for n in (10, 25, 50, 100))
    yield _build_experiment(f"{name}-epochs", f"{title}, Figure 5: local epochs", tuple(epochs))
    yield _build_experiment(
        f"{name}-case",
        f"{title}, Figures 6 to 8: an image of each class, the prompt and the report",
        (
            Row(
                "The vision-language model alone",
                benchmark.build_zero_shot_trial(replace(benchmark.corpus, test_count=benchmark.corpus.class_count)),
            ),
        ),
        seeds=(0,),
        shows_cases=True,
        reduced=Protocol("reduced", "Reduced for a CPU: SmolVLM-256M writes up to 32 tokens.", reduce_trial),
    )


EXPERIMENTS = (
    *(experiment for benchmark in BENCHMARKS for experiment in _iter_experiments(benchmark)),
    _build_experiment(
        "fedmme-blood-sites",
        "FedMME on Blood, Table 2: 5, 10 and 20 sites",
        tuple(
            row
            for sites, *percentages in zip((5, 10, 20), *TABLE_2, strict=True)
            for row in BLOOD.iter_comparison_rows(f"{sites} sites", percentages, alpha=0.3, sites=sites)
        ),
    ),
)
