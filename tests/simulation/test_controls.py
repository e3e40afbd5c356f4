from wardround.simulation.controls import run_control

SITES = {"north": [1, 2, 3], "empty": [], "south": [4]}


def describe(name, records):
    return name, len(records)


def test_run_control_local_omits_sites_below_min_records():
    assert run_control("local", SITES, [1, 2, 3, 4], describe) == [("north", 3), ("south", 1)]
    assert run_control("local", SITES, [1, 2, 3, 4], describe, min_records=3) == [("north", 3)]


def test_run_control_pooled_trains_once_on_all_records():
    assert run_control("pooled", SITES, [1, 2, 3, 4], describe) == [("pooled", 4)]
