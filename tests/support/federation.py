"""Evaluation at the sites of a `Consortium`."""

import wardround
from tests.support.datasets import CLINICS

THREE_SITES = CLINICS[:3]


def evaluate_site(parties, name, data=None, model="model", **options):
    data = parties.tables[name] if data is None else data
    return wardround.evaluate(parties.directory / model, data, **{"home": parties.homes / name, "yes": True} | options)


def export_counts(parties, name, data=None, model="model", suffix="counts", **options):
    out = parties.directory / f"{name}.{suffix}"
    wardround.evaluate(
        parties.directory / model,
        parties.tables[name] if data is None else data,
        **{"study": parties.study, "name": name, "out": out, "home": parties.homes / name, "yes": True} | options,
    )
    return out


def select_test_rows(parties):
    return parties.table[(parties.table["split"] == "test") & parties.table["clinic"].isin(parties.names)]
