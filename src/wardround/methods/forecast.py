"""The utility forecast for a study's method."""

from dataclasses import dataclass

from wardround.encoders.dataset import EncodedDataset
from wardround.methods.closed_form.utility_forecast import UtilityForecast, forecast_utility
from wardround.methods.gain_forecast import GainForecast, forecast_gain
from wardround.methods.refine.base import Refine, build_closed_form_study
from wardround.methods.refine.descent import DescentRefine
from wardround.methods.registry import instantiate_method


@dataclass(frozen=True)
class StudyForecast(UtilityForecast):
    """Adds what the site can expect on its `own_patients`, which is None if it has too few to tell."""

    own_patients: GainForecast | None


def forecast_study_utility(dataset: EncodedDataset, site_count: int, patient_count: int | None) -> StudyForecast:
    """Forecast each label's noise, and the site's gain. Arguments are as in `forecast_utility`."""
    labels = _forecast_labels(dataset, site_count, patient_count)
    return StudyForecast(**vars(labels), own_patients=forecast_gain(dataset, site_count, labels.patients))


def _forecast_labels(dataset: EncodedDataset, site_count: int, patient_count: int | None) -> UtilityForecast:
    """Run `forecast_utility` with the budget that the method of `dataset.study` spends on its closed-form fit."""
    method = instantiate_method(dataset.study)
    if isinstance(method, Refine):  # its closed-form initialization determines which labels have a low SNR
        base_dataset = dataset.with_study(method.base_method.study)
        return forecast_utility(base_dataset, site_count, patient_count, method.settings.start_share)
    if isinstance(method, DescentRefine):  # it applies the low-SNR criterion of `closed-form` with the whole budget
        dataset = dataset.with_study(build_closed_form_study(dataset.study, method.settings))
    return forecast_utility(dataset, site_count, patient_count)
