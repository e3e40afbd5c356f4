"""Generated files with the names that the manual uses, and studies at the stage that each example assumes."""

from pathlib import Path

import numpy as np
import pandas as pd

import wardround
from wardround.synthetic.hospitals import write_dataset_a
from wardround.synthetic.xrays import draw_xray

SITES = ("north", "east", "south")
ALL_SITES = (*SITES, "west")
LABELS = ("Normal", "Pneumonia", "COVID-19")
PATIENTS_PER_LABEL = 16  # at each site; `init` at `private` needs ten in training


def get_table_name(site):
    return "records.csv" if site == "north" else f"{site}.csv"


def write_data():
    """Write every input file of the manual to the working directory."""
    table = pd.read_csv(write_dataset_a("data/chest5", per_class=PATIENTS_PER_LABEL * len(ALL_SITES), size=64))
    chest5 = table.groupby("label").head(8).rename(columns={"note": "note_a"}).drop(columns="split")
    chest5.to_csv("data/chest5/notes.csv", index=False)

    table = table[table["label"].isin(LABELS)].sort_values(["split", "label"]).reset_index(drop=True)
    rng = np.random.default_rng(0)
    table = table.assign(image="data/chest5/" + table["image"], dataset=np.resize(ALL_SITES, len(table)))
    table = table.assign(age=rng.integers(20, 90, len(table)), sex=rng.choice(["f", "m"], len(table)))
    table = table.assign(alter=table["age"], geschlecht=table["sex"])
    for site, site_table in table.groupby("dataset"):
        site_table.to_csv(get_table_name(site), index=False)
    for name in ("notes.csv", "metadata.csv"):
        table.to_csv(name, index=False)
    for name in ("new-patients.csv", "new.csv"):
        table[table["split"] == "test"].drop(columns=["label", "split"]).to_csv(name, index=False)

    one_hot = pd.get_dummies(table["label"], dtype=int).set_axis(["MEL", "NV", "BCC"], axis=1)
    table[["image", "patient"]].join(one_hot).to_csv("ground-truth.csv", index=False)
    findings = {name: rng.choice([1, 0, -1], len(table)) for name in ("Edema", "Cardiomegaly")}
    table[["image", "patient"]].assign(**findings).to_csv("train.csv", index=False)

    arrays = {}
    for split, count in (("train", 48), ("test", 8)):
        labels = np.arange(count) % 8
        arrays[f"{split}_images"] = np.array([draw_xray(LABELS[label % 3], rng, 28).image for label in labels])
        arrays[f"{split}_labels"] = labels[:, None]
    for name in ("blood", "bloodmnist"):
        np.savez(f"{name}.npz", **arrays)


def init_study(**options):
    wardround.init("records.csv", "study.toml", **{"text": "note", "yes": True} | options)


def enroll_sites(sites=SITES, **options):
    init_study(**options)
    for site in sites:
        wardround.enroll(get_table_name(site), "study.toml", site, f"{site}.card", yes=True)
    wardround.roster([f"{site}.card" for site in sites], "study.toml")


def contribute_updates(sites=SITES, **options):
    enroll_sites(sites, **options)
    for site in sites:
        wardround.contribute(get_table_name(site), "study.toml", site, f"{site}.update", yes=True)


def train_model():
    contribute_updates()
    wardround.combine(list(Path().glob("*.update")), "study.toml", "model")
