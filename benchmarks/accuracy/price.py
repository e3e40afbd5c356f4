"""The forecast of `price` against real private runs."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

from benchmarks.accuracy.adapt import LARGE_SETTINGS, METRICS, SETTINGS, Setting, iter_folds, score_sites
from benchmarks.datasets import select_datasets
from benchmarks.harness import Options, Table
from wardround.data.reader import read_records
from wardround.encoders.dataset import EncodedDataset
from wardround.methods.closed_form.utility_forecast import forecast_utility
from wardround.methods.gain_forecast import forecast_gain
from wardround.methods.registry import build_method
from wardround.simulation.partitioning import partition_records
from wardround.study import ImageSpec, Study
from wardround.transports.in_process import run_federation

IMAGE_SIZES = {"chest5, images": 224, "skin4": 224, "retinamnist": 112, "derma28": 112}
SITE_COUNT = 5


def measure_gain_forecast(options: Options) -> Table:
    """The forecast of a site's gain.

    How often the range that `price` gives each site, from its training records of one fold and the consortium's size,
    holds that site's real gain over all four folds, as measured above. Cells are accuracy / AUROC / log loss.
    """
    return _tabulate_forecasts(options, SETTINGS)


def measure_large_gain_forecast(options: Options) -> Table:
    """The forecast of a site's gain, in larger studies.

    As above, on blood28 and skin10k.
    """
    return _tabulate_forecasts(options, LARGE_SETTINGS)


def _tabulate_forecasts(options: Options, settings: dict[str, Setting]) -> Table:
    yield ["Data", "Level", "Sites", "Forecast gain", "Real gain", "Width of the range", "Range holds the gain"]
    for name, setting in options.select_cases(settings).items():
        yield from ([name, *row] for row in compare_gain_forecasts(options, setting))


def compare_gain_forecasts(options: Options, setting: Setting) -> Table:
    """Yield one row for each privacy level, without the data set's name."""
    comparison, scores = next(iter_folds(options, setting)), score_sites(options, setting)
    patient_count = len(np.unique(comparison.training.patients))
    forecasts = {name: forecast_gain(comparison.sites[name], len(comparison.sites), patient_count) for name in scores}
    for level in ("private", "masked"):
        rows = []
        for name, forecast in forecasts.items():
            if forecast:
                gains = getattr(forecast, level).gains
                real_gains = scores[name].compute_mean(level) - scores[name].compute_mean("alone")
                rows.append([(*vars(gains[key]).values(), real) for key, real in zip(METRICS, real_gains, strict=True)])
        value, low, high, real = np.moveaxis(np.array(rows), 2, 0)
        yield [
            f"`{level}`",
            str(len(rows)),
            *(" / ".join(f"{mean:+.3f}" for mean in gains.mean(axis=0)) for gains in (value, real)),
            " / ".join(f"{width:.3f}" for width in (high - low).mean(axis=0)),
            " / ".join(map(str, ((low <= real) & (real <= high)).sum(axis=0))),
        ]


def measure_forecast_error(options: Options) -> Table:
    """The forecast of `price`.

    One site's forecast against four private runs of five sites with the same label mix, on chest5, skin4, retinamnist
    and derma28 at ε = 1 and 4.
    """
    yield [
        "Forecast",
        "Labels",
        "Marked by `combine`",
        "Real F1, mean",
        "Forecast F1 less real F1",
        "Mean absolute error",
    ]
    results = []
    for name, source in select_datasets(options, *IMAGE_SIZES).items():
        records = read_records(options.data_directory / source.path, images="required", notes="ignored")
        study = Study(labels=tuple(np.unique(records.labels)), image=ImageSpec(size=IMAGE_SIZES[name]))
        dataset = EncodedDataset(records, study)
        for epsilon in (1, 4):
            private_dataset = dataset.with_study(study.replace(privacy={"epsilon": epsilon}))
            results += _compare_forecast(private_dataset, options.get_repeat_count(4))
    for is_drowned, labels in pd.DataFrame(results).groupby("drowned"):
        yield [
            "Drowned" if is_drowned else "Not drowned",
            str(len(labels)),
            f"{labels['marked'].mean():.0%}",
            f"{labels['f1'].mean():.2f}",
            f"{labels['error'].mean():+.2f} ({labels['error'].count()} labels judged)",
            f"{labels['error'].abs().mean():.2f}",
        ]


def _compare_forecast(dataset: EncodedDataset, draw_count: int) -> Iterator[dict[str, float]]:
    """Yield, for each label, the first site's forecast and the mean outcome on the test split."""
    training, test = (dataset.take(dataset.raw_records.held_out == is_test) for is_test in (False, True))
    partition = partition_records(training.raw_records, "iid", SITE_COUNT, None, 0)
    sites = {name: training.take(indices) for name, indices in partition.items()}
    models = [run_federation(build_method(dataset.study), sites).model for _ in range(draw_count)]
    scores = [f1_score(test.targets, model.compute_probabilities(test).argmax(1), average=None) for model in models]
    for forecast, f1 in zip(forecast_utility(sites["site-1"], SITE_COUNT).labels, np.mean(scores, axis=0), strict=True):
        yield {
            "drowned": bool(forecast.drowned),
            "marked": np.mean([forecast.label in model.drowned for model in models]),
            "f1": f1,
            "error": np.nan if forecast.f1 is None else forecast.f1 - f1,
        }
