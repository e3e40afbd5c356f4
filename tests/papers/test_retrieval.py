import sys
from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import wardround
from tests.support.datasets import read_dataset
from wardround.errors import ConfigurationError, DataError
from wardround.papers.retrieval import compute_retrieval_scores, find_nearest_notes
from wardround.study import Study, TextSpec
from wardround.synthetic.notes import CLASSES, generate_notes


def create_dataset(*rows):
    return read_dataset(pd.DataFrame(rows, columns=["label", "note"]), Study(labels=("a", "b"), text=TextSpec()))


def test_find_nearest_notes_is_exact():
    indexed, queries = np.array(generate_notes(CLASSES * 20, 0)), np.array(generate_notes(CLASSES * 4, 1))
    vectoriser = TfidfVectorizer().fit(indexed)
    cosines = (vectoriser.transform(queries) @ vectoriser.transform(indexed).T).toarray()
    similarities, indices = find_nearest_notes(indexed, queries)
    np.testing.assert_allclose(similarities, -np.sort(-cosines)[:, :5], atol=1e-6)
    np.testing.assert_allclose(similarities, np.take_along_axis(cosines, indices, axis=1), atol=1e-6)


def test_compute_retrieval_scores_macro_averages():
    indexed = create_dataset(("a", "cough"), ("a", "fever"), ("a", "rash"), ("b", "pain"), ("b", "wheeze"), ("b", ""))
    queries = create_dataset(("a", "cough"), ("a", "fever"), ("a", "pain"), ("b", "wheeze"), ("b", ""))
    overall, per_label = compute_retrieval_scores(indexed, queries)
    assert astuple(per_label["a"]) == pytest.approx((2 / 3, 0.6, 1))
    assert astuple(overall) == pytest.approx((5 / 6, 0.5, 1))


@pytest.mark.parametrize(("note", "count", "message"), [("cough", 4, "needs 5 training notes"), ("?", 5, "no words")])
def test_compute_retrieval_scores_rejects_insufficient_notes(note, count, message):
    with pytest.raises(DataError, match=message):
        compute_retrieval_scores(create_dataset(*[("a", note)] * count), create_dataset(("a", "cough")))


@pytest.mark.parametrize("name", ["retrieval", "all"])
def test_reproduce_names_extra_before_running_without_faiss(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(ConfigurationError, match=r"\[papers\]"):
        wardround.reproduce(name, tmp_path)
