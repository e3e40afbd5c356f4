from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import wardround
from tests.support.datasets import Consortium

LABEL, SITE = "<script>alert(1)</script>", '"><img src=//x.invalid/a>'


@pytest.fixture(scope="session")
def outputs(clinics, tiny_encoders, tmp_path_factory):
    """Reports of every kind, on data with SECRET in each note, path and id, and markup in a label and a site's name."""
    directory = tmp_path_factory.mktemp("SECRET-directory")
    (directory / "SECRET-images").mkdir()
    table = pd.read_csv(clinics, dtype=str, keep_default_na=False).replace({"red": LABEL, "ash": SITE})
    for index, image in enumerate(table["image"]):
        (directory / f"SECRET-images/SECRET-{index}.png").write_bytes((clinics.parent / image).read_bytes())
    table["image"] = [f"SECRET-images/SECRET-{index}.png" for index in table.index]
    table["patient"] = "SECRET-" + table["patient"]
    table.loc[table["note"] != "", "note"] += " SECRET"
    # Give the checks something to find: a note that states its label, a copied image and a missing one.
    table.loc[table["label"] == "green", "note"] += " green SECRET"
    invalid_table = pd.concat(
        [table, table.head(1).assign(patient="SECRET-twin"), table.head(1).assign(image="SECRET.png")]
    )
    table.to_csv(directory / "SECRET.csv", index=False)

    options = {"image_root": directory, "text": "note", "site": "clinic", "skip_bad_rows": True, **tiny_encoders}
    results = wardround.simulate(invalid_table, directory / "simulation", **options)
    names = ("birch", "cedar", "elm")
    group = Consortium(directory, directory / "SECRET.csv", tiny_encoders, "masked", names)
    model = group.run_all_rounds()
    for name in names:
        site_options = {
            "name": name,
            "home": group.homes / name,
            "report": directory / f"{name}.html",
            "by": ["clinic", "patient", "image"],
        }
        wardround.evaluate(model, group.tables[name], study=group.study, out=directory / name, yes=True, **site_options)
    wardround.combine([directory / name for name in names], group.study, directory / "federation")
    wardround.explain(model, directory / "SECRET.csv", directory / "explanation.html", rows=[2, 5])
    pages = {
        "simulation": directory / "simulation" / "report.html",
        "unevaluated": group.directory / "model" / "report.html",
        "federation": directory / "federation" / "report.html",
        "site": directory / "birch.html",
        "explanation": directory / "explanation.html",
    }
    return SimpleNamespace(directory=directory, results=results, pages=pages, group=group, label=LABEL, site=SITE)


@pytest.fixture(scope="session")
def large_report(tiny_encoders, tmp_path_factory):
    """The report of 100 sites and 50 labels with long names."""
    directory, rng = tmp_path_factory.mktemp("crowded"), np.random.default_rng(0)
    for label, tint in enumerate(rng.uniform(40, 215, (50, 3))):
        (label_directory := directory / "images" / f"Diagnosis_with_a_long_name_{label}").mkdir(parents=True)
        for index in range(20):
            Image.fromarray(rng.normal(tint, 12, (8, 8, 3)).clip(0, 255).astype(np.uint8)).save(
                label_directory / f"{index}.png"
            )
    wardround.simulate(
        directory / "images", directory / "out", sites=100, calibrate=False, **tiny_encoders | {"text_encoder": None}
    )
    return directory / "out" / "report.html"
