"""Nearest-neighbor search for past cases, in the feature space of the study's encoder.

Cases are compared by image. Notes are used only in a study without images, since they cluster by their author's style.
"""

import numpy as np

from wardround.encoders.dataset import EncodedDataset


class SimilarCaseIndex:
    """Ranks `cases` by cosine similarity after centering, since uncentered features of one image type are all close."""

    def __init__(self, cases: EncodedDataset) -> None:
        self.cases = cases
        self._input = cases.study.input_names[0]
        self._is_present = cases.get_presence(self._input)
        features = np.empty((len(cases), self._get_features(next(cases.iter_chunks())[1]).shape[1]), np.float32)
        for indices, chunk in cases.iter_chunks():
            features[indices] = self._get_features(chunk)
        self._mean = features.sum(axis=0) / max(int(self._is_present.sum()), 1)
        features -= self._mean
        self._directions = _normalize_in_place(features)

    def find_nearest(self, record: EncodedDataset, count: int) -> list[tuple[int, float]]:
        """Return up to `count` (index in `cases`, similarity) pairs, nearest first: one per other patient."""
        if not record.get_presence(self._input)[0]:
            return []
        similarities = self._directions @ _normalize_in_place(self._get_features(record) - self._mean)[0]
        order = np.argsort(-similarities, kind="stable")
        order = order[(self._is_present & ~self._match_patient(record))[order]]
        first_per_patient = np.sort(np.unique(self.cases.patients[order], return_index=True)[1])
        return [(int(index), float(similarities[index])) for index in order[first_per_patient[:count]]]

    def _get_features(self, dataset: EncodedDataset) -> np.ndarray:
        return dataset.get_features(self._input, dataset.inputs.encoders[self._input].exact_pooling)

    def _match_patient(self, record: EncodedDataset) -> np.ndarray:
        """Return (cases,) bool for all cases of any patient who has the record's id, or its exact image or note."""
        query, cases = record.raw_records, self.cases.raw_records
        if query.images is None:
            is_match = cases.notes == query.notes[0]
        else:
            is_match = np.array([digest == record.content_digests[0] for digest in self.cases.content_digests])
        if query.has_patient_ids and cases.has_patient_ids:
            is_match |= cases.patients == query.patients[0]
        return np.isin(self.cases.patients, self.cases.patients[is_match])


def _normalize_in_place(rows: np.ndarray) -> np.ndarray:
    """Unlike `l2_normalize`, allocate no second array of all cases' features."""
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-9)[:, None]
    return rows
