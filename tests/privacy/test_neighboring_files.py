"""From the files to the released bytes: one patient moves a release by at most its sensitivity, or it is refused.

Both neighbouring tables are run through the public API with the same keys and noise, so the difference between the two
released files is exactly that patient's effect.
"""

import base64
import csv
import io
import math
import random
import shutil
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import safetensors.numpy
from PIL import Image

import wardround
from wardround.privacy import keys

REFINE_ROUNDS = 5
REFINE_TENSORS = {"patients", "counts", "radii", "deviations", "spreads", "sketch", "gradient"}
LABELS = ("a", "b", "c")
PARTNERS = ("east", "west")
# As docs/privacy.md states them, for three labels.
SENSITIVITIES = {
    "centre": 1,
    "sums": 1,
    **dict.fromkeys(REFINE_TENSORS, 1),
    "confusion": 1,
    "positives": 1,
    "negatives": math.sqrt(2),
    "reliability": math.sqrt(1.25),
    "overconfidence": math.sqrt(7),
    "directions": math.sqrt(2),
}
TRAINING_TENSORS = {"centre", "sums"} | REFINE_TENSORS
ID_SOURCES = ("column", "dicom", "eyepacs", "none")
SPLIT_SOURCES = ("column", "hold_out", "separate table")
TRAITS = ("plain", "many rows", "odd file name", "other encoding", "copied image", "test row", "blank id")
BAD_ROW_TRAITS = ("missing image", "unknown label")


@dataclass
class Site:
    """Generated rows, each with the number of the real patient that it belongs to."""

    directory: object
    id_source: str
    split_source: str
    rng: np.random.Generator
    rows: list = field(default_factory=list)

    def add_patient(self, number, row_count, split, *, is_new=False, **overrides):
        spellings = [f"{number:04d}", f"{number}", f" {number}.0", f"{number:06d}"]
        if number % 2:
            spellings = [f"p{number}", f"P{number}", f"p{number} ", f"Ｐ{number}"]
        label = self.rng.choice(LABELS)
        for index in range(row_count):
            patient_id = spellings[index % len(spellings)]
            row = {
                "label": label,
                "note": f"naïve µg ± {'leaf ' * (number % 4)}",
                "patient": patient_id,
                "split": split,
            }
            row["image"] = self.write_image(number, index, patient_id)
            self.rows.append(row | {"number": number, "is_new": is_new, "encoding": "utf-8"} | overrides)

    def write_image(self, number, index, patient_id):
        tint = np.random.default_rng(number).uniform(30, 220, 3)
        pixels = np.clip(tint + self.rng.normal(0, 8, (32, 32, 3)), 0, 255).astype(np.uint8)
        if self.id_source == "dicom":
            dataset = pydicom.Dataset()
            dataset.SOPClassUID, dataset.SpecificCharacterSet = pydicom.uid.SecondaryCaptureImageStorage, "ISO_IR 192"
            dataset.set_pixel_data(pixels, "RGB", 8)
            dataset.PatientID = patient_id
            dataset.save_as(self.directory / f"{number}-{index}.dcm", enforce_file_format=True)
            return f"{number}-{index}.dcm"
        name = f"{number}_{('left', 'right')[index]}.png" if self.id_source == "eyepacs" else f"{number}-{index}.png"
        Image.fromarray(pixels).save(self.directory / name)
        return name

    def write_table(self, name, rows):
        columns = ["image", "label", "note"] + ["patient"] * (self.id_source == "column")
        columns += ["split"] * (self.split_source != "hold_out")
        content = ",".join(columns).encode() + b"\n"
        for row in rows:
            line = io.StringIO()
            csv.writer(line, lineterminator="\n").writerow(row[column] for column in columns)
            content += line.getvalue().encode(row["encoding"], errors="replace")
        (self.directory / name).write_bytes(content)
        return self.directory / name

    def write_tables(self, prefix, excluded_patient=None):
        """Return the training table and the evaluation table."""
        rows = [row for row in self.rows if row["number"] != excluded_patient]
        if self.split_source != "separate table":
            return (self.write_table(f"{prefix}.csv", rows),) * 2
        return tuple(
            self.write_table(f"{prefix}-{is_new}.csv", [row for row in rows if row["is_new"] == is_new])
            for is_new in (False, True)
        )


def generate_site(directory, seed, id_source, split_source, trait):
    """Return a site, and the patient that its neighbour lacks."""
    site = Site(directory, id_source, split_source, np.random.default_rng(seed))
    max_rows = {"none": 1, "eyepacs": 2}.get(id_source, 4)
    held_out = "val" if split_source == "separate table" and trait == "test row" else "test"
    for number in range(10):
        is_new = number >= 6
        site.add_patient(number, min(max_rows, 2 + number % 2), held_out if is_new else "train", is_new=is_new)
    target = 100 + seed
    split = "test" if trait == "test row" or (trait in ("plain", "many rows") and seed % 2) else "train"
    options = {"is_new": split == "test"}
    options |= {"other encoding": {"encoding": "cp1252"}, "blank id": {"patient": ""}}.get(trait, {})
    site.add_patient(
        target, max_rows if trait in ("many rows", "blank id", "copied image", *BAD_ROW_TRAITS) else 1, split, **options
    )
    image = directory / site.rows[-1]["image"]
    if trait == "odd file name":
        site.rows[-1]["image"] = image.rename(image.with_stem("repeat scan")).name
    if trait == "missing image":
        image.unlink()
    if trait == "unknown label":
        site.rows[-1]["label"] = "z"
    if trait == "copied image" and id_source != "dicom":
        originals = {row["number"]: row for row in site.rows if 6 <= row["number"] < 10}
        for copy, original in zip(site.rows[-max_rows:], originals.values(), strict=False):
            shutil.copy(directory / original["image"], directory / copy["image"])
    return site, target


class Federation:
    """One site under test and two partners, with keys and noise that depend on the site and the step alone."""

    def __init__(self, directory, study, partner_table, options, monkeypatch):
        self.directory, self.study, self.monkeypatch = directory, study, monkeypatch
        self.partner_table, self.options = partner_table, options

    def run_step(self, function, name, step, *arguments, **options):
        secrets = SimpleNamespace(token_bytes=random.Random(f"{name} {step}").randbytes)
        self.monkeypatch.setattr(keys, "secrets", secrets)
        options = {"home": self.directory / f"{name}.home", "out": self.directory / f"{name}.{step}"} | options
        function(*arguments, study=self.study, name=name, yes=True, **options, **self.options)
        return options["out"]

    def enroll(self, table):
        self.directory.mkdir()
        self.study = shutil.copy(self.study, self.directory / "study.toml")
        tables = {"north": table} | dict.fromkeys(PARTNERS, self.partner_table)
        study = wardround.roster([self.run_step(wardround.enroll, n, "card", t) for n, t in tables.items()], self.study)
        card = next(card for card in study.roster if card.name == "north")
        return {name: np.frombuffer(base64.b64decode(text), "<f4") for name, text in card.sums.items()}

    def contribute(self, table, step, neighbor, state):
        """Each neighbour continues from its own copy of the ledger after enrolment."""
        home, out = self.directory / f"north-{neighbor}.home", self.directory / f"north-{neighbor}.{step}"
        if not home.exists():
            shutil.copytree(self.directory / "north.home", home)
        return self.run_step(wardround.contribute, "north", step, table, home=home, out=out, state=state)

    def evaluate(self, model, table):
        """Return the total over all sites, in which the masks cancel."""
        files = [self.run_step(wardround.evaluate, "north", "counts", model, table)]
        files += [
            self.run_step(wardround.evaluate, n, "counts", model, self.partner_table, abstain=True) for n in PARTNERS
        ]
        parts = [read_released(file) for file in files]
        return {name: sum(part[name] for part in parts) for name in parts[0]}


def read_released(path):
    tensors = safetensors.numpy.load_file(path)
    return {name[len("released.") :]: values for name, values in tensors.items() if name.startswith("released")}


def measure_shifts(first, second):
    """Return the L2 distance of each tensor, in units of its sensitivity."""
    differences = {name: first[name] - second[name] for name in first}
    return {
        name: np.linalg.norm(value.view(np.int64) * 2.0**-32 if value.dtype == np.uint64 else value)
        / SENSITIVITIES[name]
        for name, value in differences.items()
    }


def compare_releases(
    directory, encoders, monkeypatch, seed, id_source, split_source, trait, method="closed-form", **init_options
):
    """Return the shift of every release that both neighbours make before either is refused."""
    (directory / "partner").mkdir(parents=True)
    site, target = generate_site(directory, seed, id_source, split_source, trait)
    partner = Site(directory / "partner", id_source, split_source, site.rng)
    for number in range(200, 204):
        partner.add_patient(number, 1, "train")
    partner_table = partner.write_tables("partner")[0]
    tables = site.write_tables("with"), site.write_tables("without", target)
    settings = {"hold_out": 0.4 * (split_source == "hold_out"), "labels": LABELS, "text": "note"}
    settings |= {"method": method, "settings": {"rounds": REFINE_ROUNDS} if method == "refine" else {}}
    wardround.init(partner_table, directory / "study.toml", yes=True, **settings, **encoders, **init_options)
    has_single_rows = id_source == "none" or (id_source == "eyepacs" and trait == "odd file name" and seed % 2)
    options = {"one_row_per_patient": True} if has_single_rows else {}
    options |= {"skip_bad_rows": True} if trait in BAD_ROW_TRAITS else {}
    federations = [
        Federation(directory / name, directory / "study.toml", partner_table, options, monkeypatch)
        for name in ("with", "without")
    ]
    shifts, first = {}, federations[0]
    try:
        shifts |= measure_shifts(
            *(federation.enroll(table) for federation, (table, _) in zip(federations, tables, strict=True))
        )
        # Under one roster and from one state, since the cards' noisy sums and the states are public before a round.
        state_path = directory / "state"
        for round_index in range(REFINE_ROUNDS if method == "refine" else 1):
            step, state = f"update-{round_index}", state_path if round_index else None
            updates = [first.contribute(table, step, index, state) for index, (table, _) in enumerate(tables)]
            for name, shift in measure_shifts(*map(read_released, updates)).items():
                shifts[name] = max(shift, shifts.get(name, 0))
            others = [first.run_step(wardround.contribute, name, step, partner_table, state=state) for name in PARTNERS]
            model = wardround.combine([updates[0], *others], first.study, directory / "model", state=state_path)
        totals = [federation.evaluate(model, table) for federation, (_, table) in zip(federations, tables, strict=True)]
        shifts |= measure_shifts(*totals)
    except wardround.WardroundError:
        refused_step = "card" if not shifts else "counts"
        assert "sums" in shifts or not shifts, "the records were enrolled, and then refused in training"
        assert not all((federation.directory / f"north.{refused_step}").exists() for federation in federations)
    return shifts


def assert_bounded_in_one_phase(shifts):
    assert all(shift <= 1.001 for shift in shifts.values()), shifts
    # Floating-point rounding alone moves a tensor by far less than this.
    assert len({name in TRAINING_TENSORS for name, shift in shifts.items() if shift > 1e-3}) <= 1, shifts


@pytest.mark.slow
@pytest.mark.parametrize("trait", TRAITS)
@pytest.mark.parametrize("id_source", ID_SOURCES)
def test_one_patient_moves_each_release_by_at_most_its_sensitivity(
    tmp_path, tiny_encoders, monkeypatch, id_source, trait
):
    offset = ID_SOURCES.index(id_source) + TRAITS.index(trait)
    split_sources = SPLIT_SOURCES if id_source == "column" else [SPLIT_SOURCES[offset % 3]]
    for seed, split_source in enumerate(split_sources, offset):
        directory = tmp_path / str(seed)
        shifts = compare_releases(directory, tiny_encoders, monkeypatch, seed, id_source, split_source, trait)
        assert_bounded_in_one_phase(shifts)
        if trait in ("plain", "many rows"):  # refusing everything, or ignoring the patient, must not pass
            assert shifts.keys() == SENSITIVITIES.keys() - REFINE_TENSORS
            assert max(shifts.values()) > 0.5


@pytest.mark.parametrize(
    ("method", "trait", "seed"),
    [("refine", "many rows", 0), ("refine", "many rows", 1), *(("closed-form", trait, 0) for trait in BAD_ROW_TRAITS)],
)
def test_refine_and_skipped_rows_keep_the_bound(tmp_path, tiny_encoders, monkeypatch, method, trait, seed):
    monkeypatch.setattr("wardround.methods.refine.descent.TARGET_CENTRE_ERROR", math.inf)  # enables the sketch
    shifts = compare_releases(tmp_path, tiny_encoders, monkeypatch, seed, "column", "column", trait, method)
    assert_bounded_in_one_phase(shifts)
    assert {"confusion", *(REFINE_TENSORS if method == "refine" else ["sums"])} <= shifts.keys()
    assert max(shifts.values()) > 0.5


def test_public_data_keeps_the_bound(tmp_path, tiny_encoders, monkeypatch, public_table):
    shifts = compare_releases(
        tmp_path, tiny_encoders, monkeypatch, 0, "column", "column", "many rows", public_data=public_table
    )
    assert_bounded_in_one_phase(shifts)
    assert min(shifts["centre"], shifts["sums"]) > 0.5
