from pathlib import Path

import pytest

from wardround.data.options import DataKeywords, DataOptions
from wardround.errors import WardroundError
from wardround.study import Columns


def test_from_keywords_converts_every_keyword():
    names = {
        "image": "i",
        "uncertain": "absent",
        "patient": "p",
        "split": "s",
        "site": "h",
        "one_row_per_patient": True,
    }
    keywords = {"label": ["a", "b"], "label_map": ["x=y"], "text": "t", "image_root": "~/r", "skip_bad_rows": True}
    assert (names | keywords).keys() == DataKeywords.__annotations__.keys()
    columns = Columns(label=("a", "b"), label_map={"x": "y"}, text=("t",), **names)
    assert DataOptions.from_keywords(**names, **keywords) == DataOptions(columns, Path.home() / "r", skip_bad_rows=True)


@pytest.mark.parametrize("keyword", ["patinet", "pinned_patient", "uncertain"])
def test_from_keywords_rejects_an_unknown_keyword_or_invalid_value(keyword):
    with pytest.raises(WardroundError, match=keyword):
        DataOptions.from_keywords(**{keyword: "x"})
