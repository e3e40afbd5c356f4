"""Small encoders, data and consortia for tests."""

import string
from itertools import chain

import numpy as np
import pandas as pd
from PIL import Image

import wardround
from wardround.data.options import DataOptions, Purpose
from wardround.data.reader import read_study_records
from wardround.encoders.dataset import EncodedDataset

LABELS = ("blue", "green", "red")
CLINICS = ("ash", "birch", "cedar", "elm", "fir")
WORDS = {"blue": ("sky", "sea"), "green": ("leaf", "moss"), "red": ("rose", "brick")}
FILLER_WORDS = ("seen", "today", "with", "mild", "pain")


def write_image_encoder(directory, seed=0):
    import torch
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 32}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        ViTModel(ViTConfig(image_size=32, patch_size=8, initializer_range=0.1, **sizes)).save_pretrained(directory)
    return directory


def write_text_encoder(directory):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase + string.digits]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER_WORDS, *chain(*WORDS.values())]
    vocabulary = {word: index for index, word in enumerate([*words, *letters])}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=128, **sizes)).save_pretrained(
            directory
        )
    BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    return directory


def write_clinics(directory, patient_count=300):
    """Write noisy colored images with notes that mostly match the color. The clinic "fir" has no notes."""
    rng, rows = np.random.default_rng(0), []
    (directory / "images").mkdir()
    for patient in range(patient_count):
        clinic = patient % len(CLINICS)
        label = rng.choice(3, p=np.roll([0.7, 0.25, 0.05], clinic))
        split = "test" if rng.random() < 0.25 else "train"
        for _ in range(1 + (patient % 7 == 0)):
            color = 110 + 45 * np.eye(3)[2 - label] + rng.normal(0, 12, 3)
            image = f"images/{len(rows)}.png"
            pixels = np.clip(color + rng.normal(0, 20, (32, 32, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / image)
            word = rng.choice(WORDS[LABELS[label if rng.random() < 0.8 else rng.integers(3)]])
            note = " ".join([*rng.choice(FILLER_WORDS, rng.integers(1, 4)), word])
            has_note = CLINICS[clinic] != "fir" and rng.random() < 0.9
            rows.append((image, LABELS[label], note if has_note else "", f"p{patient}", CLINICS[clinic], split))
    table = pd.DataFrame(rows, columns=["image", "label", "note", "patient", "clinic", "split"])
    table.to_csv(directory / "records.csv", index=False)
    return directory / "records.csv"


def write_public_table(directory, count=110):
    """Write unlabelled images and notes that resemble those of `write_clinics`, and share none with them."""
    rng = np.random.default_rng(1)
    (directory / "images").mkdir()
    table = pd.DataFrame({"image": [f"images/{index}.png" for index in range(count)]})
    for index, image in enumerate(table["image"]):
        tint = 110 + 45 * np.eye(3)[index % 3] + rng.normal(0, 12, 3)
        pixels = np.clip(tint + rng.normal(0, 20, (32, 32, 3)), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / image)
    table["note"] = [
        " ".join([*rng.choice(FILLER_WORDS, 5), rng.choice(WORDS[LABELS[index % 3]])]) for index in range(count)
    ]
    table.to_csv(directory / "public.csv", index=False)
    return directory / "public.csv"


def read_dataset(data, study, purpose=Purpose.TRAINING, **keywords):
    """Return the dataset of `data` under `study`, without validating its images."""
    return EncodedDataset(read_study_records(data, study, DataOptions.from_keywords(**keywords), purpose), study)


class Consortium:
    """Acts as the sites and the coordinator of a file exchange, through the Python API."""

    def __init__(self, directory, table, encoders, privacy, names=CLINICS, *, enroll=True, **options):
        self.directory = directory / f"study-{len(list(directory.glob('study-*')))}"
        self.homes, self.names, self.study = directory / "homes", tuple(names), self.directory / "study.toml"
        self.table = pd.read_csv(table, dtype=str, keep_default_na=False)
        self.table["image"] = [str(table.parent / image) for image in self.table["image"]]
        self.tables = {name: self.table[self.table["clinic"] == name] for name in names}
        wardround.init(table, self.study, privacy=privacy, text="note", yes=True, **encoders | options)
        if privacy != "open" and enroll:
            wardround.roster([self.enroll(name) for name in names], self.study)

    def enroll(self, name, out=None, **options):
        out = self.directory / (out or f"{name}.card")
        wardround.enroll(self.tables[name], self.study, name, out, **{"home": self.homes / name, "yes": True} | options)
        return out

    def contribute(self, name, out=None, **options):
        options = {"home": self.homes / name, "yes": True} | options
        return wardround.contribute(
            self.tables[name], self.study, name, self.directory / (out or f"{name}.update"), **options
        )

    def withdraw(self, name):
        return wardround.withdraw(self.study, name, self.directory / f"{name}.gone", home=self.homes / name, yes=True)

    def combine(self, files, out="model", **options):
        return wardround.combine(files, self.study, self.directory / out, **options)

    def contribute_all(self, names=None, suffix="update", **options):
        return [self.contribute(name, f"{name}.{suffix}", **options) for name in names or self.names]

    def run_all_rounds(self):
        """Run every round by files, and return the model."""
        state, model = self.directory / "state", None
        while model is None:
            files = self.contribute_all(state=state if state.exists() else None, overwrite=True)
            model = self.combine(files, state=state)
        return model

    def get_epsilon_spent(self, name):
        return wardround.ledger(home=self.homes / name)["sites"][name]["epsilon_spent"]
