"""The benchmarks by name, in the order of docs/benchmarks.md."""

import pkgutil
from collections.abc import Callable

from benchmarks.harness import Options, Table

# Name -> "module:function" under `benchmarks`. The first part of the module is the section of the page.
BENCHMARKS = {
    "levels": "accuracy.closed_form:measure_levels",
    "modalities": "accuracy.closed_form:measure_modalities",
    "membership": "accuracy.closed_form:measure_membership",
    "public-data": "accuracy.public_data:measure_public_data",
    "adapt": "accuracy.adapt:measure_adaptation",
    "adapt-notes": "accuracy.adapt:measure_adaptation_with_notes",
    "adapt-large": "accuracy.adapt:measure_large_adaptation",
    "price-gain": "accuracy.price:measure_gain_forecast",
    "price-gain-large": "accuracy.price:measure_large_gain_forecast",
    "price": "accuracy.price:measure_forecast_error",
    "refine": "accuracy.refine:measure_exact",
    "refine-private": "accuracy.refine:measure_private",
    "refine-private-folds": "accuracy.refine:measure_private_folds",
    "calibration": "accuracy.evaluation:measure_calibration",
    "unfamiliar-images": "accuracy.evaluation:measure_ood_detection",
    "pooled-scores": "accuracy.evaluation:measure_pooled_scores",
    "heat-maps": "accuracy.heat_maps:measure_localization",
    "precision": "accuracy.precision:measure_mixed_precision",
    "encoding": "performance.encoding:measure_encoding",
    "gpu": "performance.gpu:measure_gpu_encoding",
    "startup": "performance.commands:measure_startup",
    "simulate": "performance.commands:measure_simulation",
    "contribute": "performance.commands:measure_contribution",
    "scaling-rows": "performance.scaling:measure_rows",
    "scaling-analyses": "performance.scaling:measure_analyses",
    "scaling-files": "performance.scaling:measure_large_files",
    "scaling-sites": "performance.scaling:measure_sites",
    "scaling-labels": "performance.scaling:measure_labels",
    "scaling-describe": "performance.scaling:measure_describe",
    "other-commands": "performance.scaling:measure_other_commands",
    "decoding": "performance.decoding:measure_decoding",
    "captioning": "performance.captioning:measure_captioning",
    "finetune-step": "performance.finetuning:measure_step",
    "finetune-round": "performance.finetuning:measure_round",
    "network-overhead": "performance.network:measure_overhead",
    "network-sizing": "performance.network:measure_sizing",
    "network-finetune": "performance.network:measure_finetuning",
}


def load_benchmark(name: str) -> Callable[[Options], Table]:
    """Import a benchmark. Its docstring is a title, a blank line and the method; it yields the header row first."""
    return pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")
