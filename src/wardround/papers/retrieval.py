"""OmniMed-FL's retrieval experiment: exact inner-product search over the TF-IDF vectors of notes."""

from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.errors import ConfigurationError, DataError

MAX_TERMS = 4096
NEIGHBOR_COUNT = 5


@dataclass(frozen=True)
class RetrievalScores:
    """Means over queries. The field names are stored as the names of measures.

    Attributes:
        top1_accuracy: Whether the nearest note has the query's label.
        precision_at_5: The fraction of the nearest five that have it.
        top1_similarity: The cosine similarity of the nearest note.
    """

    top1_accuracy: float
    precision_at_5: float
    top1_similarity: float


def require_faiss() -> None:
    """Raise `ConfigurationError` if the extra `papers` is not installed."""
    if not find_spec("faiss"):
        raise ConfigurationError(
            "The retrieval experiment needs FAISS, which is not installed. "
            "Run `pip install '.[papers]'` in wardround's source directory."
        )


def find_nearest_notes(indexed: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Search `indexed` for each of `queries`. The vocabulary is fitted on `indexed` only.

    Returns:
        The cosine similarities and the indices into `indexed`, each (queries, 5), nearest first.
    """
    import faiss
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(max_features=MAX_TERMS, dtype=np.float32)
    try:
        vectors = vectorizer.fit_transform(indexed).toarray()
    except ValueError:
        raise DataError("The training notes contain no words. Name another column with --text.") from None
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    similarities, indices = index.search(vectorizer.transform(queries).toarray(), NEIGHBOR_COUNT)
    return similarities, indices


def compute_retrieval_scores(
    indexed: EncodedDataset, queries: EncodedDataset
) -> tuple[RetrievalScores, dict[str, RetrievalScores]]:
    """Return the macro average, and the scores of each label that has a query. Records without a note are skipped."""
    indexed, queries = (dataset.take(dataset.get_presence("text")) for dataset in (indexed, queries))
    if len(indexed) < NEIGHBOR_COUNT or not len(queries):
        raise DataError(
            f"Retrieval needs {NEIGHBOR_COUNT} training notes and one test note, and {indexed.raw_records.source} has "
            f"{len(indexed)} and {len(queries)}. Name a column of notes with --text."
        )
    similarities, indices = find_nearest_notes(indexed.load_values("text"), queries.load_values("text"))
    hits = indexed.targets[indices] == queries.targets[:, None]
    per_query = np.column_stack([hits[:, 0], hits.mean(axis=1), similarities[:, 0]])
    per_label = {
        queries.study.labels[label]: per_query[queries.targets == label].mean(axis=0)
        for label in np.unique(queries.targets)
    }
    overall = np.mean(list(per_label.values()), axis=0)
    return RetrievalScores(*overall.tolist()), {name: RetrievalScores(*row.tolist()) for name, row in per_label.items()}
