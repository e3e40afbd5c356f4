import os
from unittest.mock import Mock

import pandas as pd
import pytest

from wardround.data.options import DataOptions, Purpose
from wardround.data.reader import read_records
from wardround.errors import DataError
from wardround.study import Columns


def get_relative_paths(records, root):
    return [path.relative_to(root).as_posix() for path in records.images]


def test_read_records_finds_default_columns_except_site(write_images, write_csv):
    write_images("a.png")
    records = read_records(write_csv("Image ID,DX,lesion_id,PatientID,Split,site,note", "a,x,l,p,train,s,hello"))
    assert records.columns == Columns(image="Image ID", label="DX", patient="PatientID", split="Split")
    assert (records.sites, records.notes.tolist()) == (None, [""])


def test_read_records_prefers_named_then_hinted_then_default_columns(write_images, write_csv):
    write_images("a.png")
    path = write_csv("image,label,hinted,given", "a,usual,hint,explicit")
    assert (
        read_records(path, DataOptions(Columns(label="Given")), hints=Columns(label="hinted")).labels[0] == "explicit"
    )
    assert read_records(path, hints=Columns(label="hinted")).labels[0] == "hint"
    assert read_records(path, hints=Columns(label="absent", site="absent")).labels[0] == "usual"


@pytest.mark.parametrize(
    ("lines", "arguments", "message"),
    [
        (
            ["image,label", "a,x"],
            {"options": DataOptions(Columns(patient="who"))},
            "no column 'who'.*'image', 'label'.*--patient",
        ),
        (["image,dx,diagnosis", "a,x,y"], {}, "'dx', 'diagnosis'.*--label"),
        (["image,label,label", "a,x,y"], {}, "2 columns named 'label'"),
        (["image,outcome", "a,x"], {}, "no label column.*--label"),
        (["note,label", "a,x"], {"images": "required", "notes": "search"}, "no image column.*--image"),
        (["note,label", "a,x"], {}, "--image.*--text"),
        (["image,label", "a,x"], {"options": DataOptions(Columns(text=("LABEL",)))}, "both the label and text"),
        (["image,label"], {}, "no rows"),
        (["image,label,split", "a,x,train", "b,x,later", "b,x,"], {}, "2 rows: 3, 4.\n.*'later', ''"),
        (["image,label,patient,split", "a,x,p,val", "b,x,p,test"], {}, "same patient.*\n.*'p', in 2 rows: 2, 3"),
        (["image,label,patient,split", "a,x,p,train", "./a.png,x,q,test"], {}, "same image.*\n.*2 rows: 2, 3"),
        (["image,label", "a,x"], {"options": DataOptions.from_keywords(image_root="nowhere")}, "no directory nowhere"),
    ],
)
def test_read_records_rejects_invalid_tables(write_images, write_csv, lines, arguments, message):
    write_images("a.png", "b.png")
    with pytest.raises(DataError, match=message):
        read_records(write_csv(*lines), **arguments)


def test_read_records_lists_empty_labels_and_missing_images_together(write_images, write_csv):
    write_images("a.png", "twice.png", "images/twice.jpg")
    with pytest.raises(DataError) as error:
        read_records(write_csv("Title", "image,label", "a,", "", "gone,x", "twice,x", ",x", "a,", "x" * 300 + "/a,x"))
    for substring in (
        "2 rows: 3, 8",
        "row 5: 'gone' was not",
        "row 6: 'twice' could be",
        "row 7: the image cell",
        "row 9",
    ):
        assert substring in str(error.value)


def test_read_records_resolves_paths_and_ids(write_images, write_csv, tmp_path):
    write_images("images/007.png", "images/7.jpg", "images/1.2.840.dcm", "scans/b.png", "IM1", "c.png", "images/c.png")
    (tmp_path / "images/7.json").touch()
    expected = {
        "007": "images/007.png",
        "7": "images/7.jpg",
        "1.2.840": "images/1.2.840.dcm",
        "scans\\b.png": "scans/b.png",
        "Scans/B.PNG": "scans/b.png",
        str(tmp_path / "scans/b"): "scans/b.png",
        "IM1": "IM1",
        "c.png": "c.png",
    }
    assert get_relative_paths(
        read_records(write_csv("image", *expected), purpose=Purpose.PREDICTION), tmp_path
    ) == list(expected.values())


def test_read_records_searches_image_root(write_images, write_csv, tmp_path):
    write_images("a.png", "root/part_1/a.png", "root/part_2/b.png")

    def locate(*references):
        return get_relative_paths(
            read_records(
                write_csv("image", *references), DataOptions(image_root=tmp_path / "root"), Purpose.PREDICTION
            ),
            tmp_path,
        )

    assert locate("a", "D:\\export\\b.png") == ["root/part_1/a.png", "root/part_2/b.png"]
    with pytest.raises(DataError, match=r"Rows 2 .* and 3 .* by file name only"):
        locate("ann/a.png", "bob/a.png")


def test_read_records_lists_each_directory_once(write_images, write_csv, monkeypatch):
    write_images(*(f"images/{number}.png" for number in range(200)))
    path = write_csv("image,label", *(f"{number},x" for number in range(200)))
    for name in ("scandir", "stat"):
        monkeypatch.setattr(os, name, Mock(wraps=getattr(os, name)))
    assert len(read_records(path)) == 200
    assert 0 < os.scandir.call_count + os.stat.call_count < 20


def test_read_records_keeps_ids_as_text_and_unifies_label_spellings(create_records):
    records = create_records(
        ["None", "NA", "Pleural  effusion", " pleural effusion", "pleural effusion"],
        patient=["007", "7", "NA", "None", "7"],
    )
    assert records.labels.tolist() == ["None", "NA", *["pleural effusion"] * 3]
    assert records.get_source_ids().tolist() == ["007", "7", "NA", "None", "7"]
    assert records.patients[records.identified].tolist() == ["7", "7", "7"]


def test_encode_indicators_uses_the_study_label_order(create_records):
    assert create_records(["A", "C"]).encode_indicators("ABC", multi_label=False).argmax(axis=1).tolist() == [0, 2]
    assert create_records(["c", "B"]).encode_indicators("ABC", multi_label=False).argmax(axis=1).tolist() == [2, 1]
    with pytest.raises(DataError, match="'D'"):
        create_records(["A", "D"]).encode_indicators("ABC", multi_label=False)


def test_read_records_warns_about_similar_labels(create_records, capsys):
    create_records(["HER2+", "HER2-", "1.5", "15", "-1", "1"])
    assert capsys.readouterr().err == ""
    create_records(["Normal", "Normal."])
    stderr = capsys.readouterr().err
    assert "'Normal', 'Normal.' look alike" in stderr


def test_read_records_holds_out_only_test_rows(create_records):
    assert create_records(list("xxxx"), split=["Train", "val", "validation", " TEST"]).held_out.tolist() == [0, 0, 0, 1]


def test_read_records_groups_rows_without_an_id_by_image(write_images, write_csv):
    write_images("images/a.png", "b.png", "c.png")
    first, same_image, other_image = read_records(write_csv("image,label", "a,x", "images\\a.png,y", "b,x")).patients
    assert first == same_image != other_image
    records = read_records(write_csv("image,label,patient", "a,x,", "b,x,", "c,x,2"))
    assert (len(set(records.patients)), records.identified.tolist()) == (3, [False, False, True])


def test_read_records_for_prediction_keeps_every_row_and_reads_no_labels():
    frame = pd.DataFrame({"note": ["a", None, "a"], "dx": None, "diagnosis": None, "split": ["?", None, "test"]})
    records = read_records(frame, DataOptions(Columns(patient="absent")), Purpose.PREDICTION, notes="search")
    assert (records.notes.tolist(), records.labels, records.held_out) == (["a", "", "a"], None, None)


def test_read_records_ignores_images_on_request(write_csv):
    assert read_records(write_csv("image,label,note", "gone,x,hi"), images="ignored", notes="search").images is None


@pytest.mark.slow
def test_read_records_reads_ham10000_metadata(shared_data):
    records = read_records(
        shared_data / "skin4/metadata.csv", DataOptions(Columns(text=("age", "sex"), site="dataset"))
    )
    assert (len(records), len(set(records.sites)), len(set(records.labels))) == (3443, 4, 7)
    assert (records.images[0].name, records.notes[0]) == ("ISIC_0027419.jpg", "age: 80; sex: male")
