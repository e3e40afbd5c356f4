"""Published layouts of the papers' data sets, and site-specific label spellings."""

import pytest

import wardround
from wardround.data.options import DataOptions, Purpose
from wardround.data.reader import read_extra_columns, read_records, read_study_records
from wardround.errors import DataError
from wardround.study import Columns, Study

RSNA = (
    "patientId,x,y,width,height,Target",
    "0a-1,,,,,0",
    "0b-2,264.0,152.0,213.0,379.0,1",
    "0b-2,562.0,152.0,256,453,1",
)


def test_read_records_merges_rsna_rows_except_for_prediction(write_images, write_csv, tmp_path):
    write_images("stage_2_train_images/0a-1.dcm", "stage_2_train_images/0b-2.dcm", "stage_2_test_images/0c-3.dcm")
    records = read_records(write_csv(*RSNA))
    assert [path.stem for path in records.images] == records.patients.tolist() == ["0a-1", "0b-2"]
    assert (records.labels.tolist(), records.rows.tolist()) == (["0", "1"], [2, 3])
    assert read_extra_columns(write_csv(*RSNA), ["X"], records, "by")["X"].tolist() == ["", "264.0"]
    study = Study(labels=("0", "1"), image={}, columns=records.columns)
    assert read_study_records(write_csv(*RSNA), study, purpose=Purpose.PREDICTION).rows.tolist() == [2, 3, 4]

    write_images("a.png")
    other_site_records = read_study_records(write_csv("patient_id,image,label", "0a-1,a.png,1"), study)
    assert (other_site_records.images.tolist(), other_site_records.patients.tolist()) == (
        [tmp_path / "a.png"],
        ["0a-1"],
    )


def test_read_records_does_not_infer_png_files_from_patient_ids(write_images, write_csv):
    write_images("images/1.png")
    assert (
        read_records(write_csv("patient_id,note,label", "1,cough,x"), DataOptions(Columns(text=("note",)))).images
        is None
    )


def test_read_records_groups_both_eyepacs_eyes(write_images, write_csv):
    write_images("train/10_left.jpeg", "train/10_right.jpeg", "train/13_left.jpeg", "sample/10_left.jpeg")
    records = read_records(write_csv("image,level", "10_left,0", "10_right,2", "13_left,0"))
    assert (records.patients.tolist(), records.has_patient_ids) == (["10", "10", "13"], True)


def test_read_records_reads_nih(write_images, write_csv):
    write_images(
        "images_001/images/00000001_000.png", "images_002/images/00000001_001.png", "images_002/images/2_000.png"
    )
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,OriginalImage[Width,Height],"
    rows = ["00000001_000.png,Mass,0,1", "00000001_001.png,Mass|Edema,1,1", "2_000.png,No Finding,0,2"]
    records = read_records(write_csv(header, *(f"{row},58,2682,2749," for row in rows)))
    assert records.encode_indicators(["Edema", "Mass", "No Finding"], multi_label=True).tolist() == [
        [0, 1, 0],
        [1, 1, 0],
        [0, 0, 1],
    ]
    assert records.patients.tolist() == ["1", "1", "2"]


def test_read_records_reads_ham10000(write_images, write_csv):
    write_images(
        "HAM10000_images_part_1/ISIC_1.jpg", "HAM10000_images_part_2/ISIC_2.jpg", "masks/ISIC_1_segmentation.png"
    )
    lines = ("lesion_id,image_id,dx,dx_type,age", "HAM_1,ISIC_1,bkl,histo,80.0", "HAM_1,ISIC_2,bkl,histo,80.0")
    records = read_records(write_csv(*lines))
    assert [path.parent.name[-6:] for path in records.images] == ["part_1", "part_2"]
    assert (records.labels.tolist(), set(records.patients)) == (["bkl", "bkl"], {"ham_1"})


def test_read_records_rejects_different_files_with_one_name(write_images, write_csv, tmp_path):
    write_images("scans/a.png", "masks/a.png")
    (tmp_path / "masks/a.png").write_bytes(b"other")
    with pytest.raises(DataError, match=r"'a' could be 'masks/a\.png', 'scans/a\.png'"):
        read_records(write_csv("image,label", "a,x"))


def test_read_records_merges_one_row_per_finding(write_images, write_csv):
    write_images("a.png", "b.png")
    path = write_csv("image,label", "a,Mass", "b,Mass", "a,Edema", "a,mass")
    assert read_records(path, multi_label=True).labels.tolist() == ["Mass|Edema", "Mass"]
    assert read_records(path).labels.tolist() == ["Mass", "Mass", "Edema"]


def test_read_records_prefers_the_callers_label_map_and_maps_each_label_once(write_images, write_csv, tmp_path):
    write_images("a.png", "b.png", "c.png", "set/PNA/d.png")
    path, hints = write_csv("image,label", "a, PNA", "b,erguss|pna", "c,1"), Columns(label_map={"1": "Hinted"})
    column_options = Columns.from_keywords(label_map=["pna=Pneumonia", "Erguss=Effusion", "1=pna"])
    assert read_records(path, DataOptions(column_options), hints=hints).labels.tolist() == [
        "Pneumonia",
        "Effusion|Pneumonia",
        "pna",
    ]
    assert read_records(path, hints=hints).labels[2] == "Hinted"
    assert read_records(tmp_path / "set", DataOptions(column_options)).labels.tolist() == ["Pneumonia"]


def test_check_rejects_volumes_and_series(write_images, write_csv, tmp_path):
    write_images("series/1.png")
    (tmp_path / "head.nii.gz").write_bytes(b"\x1f\x8b")
    series, volume = map(str, wardround.check(write_csv("image,label", "series,a", "head.nii.gz,b")).errors)
    assert "row 2: 'series' is a directory; a series or volume is not supported" in series
    assert "head.nii.gz is a volume, and volumes are not supported" in volume


def test_read_records_warns_about_empty_rows_for_prediction(write_images, write_csv, capsys):
    write_images("a.png", "b.png")
    read_records(write_csv("image,age", "a,1", "b,2", ","), purpose=Purpose.PREDICTION)
    assert not capsys.readouterr().err
    read_records(write_csv("image,age", "a,1", ",", "b,2"), purpose=Purpose.PREDICTION)
    assert "no record in row 3" in capsys.readouterr().err
