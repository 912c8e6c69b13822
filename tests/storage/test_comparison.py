import math

from trainer.storage.comparison import MISSING, Change, compare, without_folders


def test_it_lists_changed_removed_and_added_keys_in_order():
    changes = compare({"gone": None, "lr": 0.1, "nan": math.nan}, {"new": 1, "lr": 0.2, "nan": math.nan})
    assert changes == [Change("gone", None, MISSING), Change("lr", 0.1, 0.2), Change("new", MISSING, 1)]
    assert [change.describe() for change in changes] == [
        "gone was None and is now not set",
        "lr was 0.1 and is now 0.2",
        "new was not set and is now 1",
    ]


def test_keys_can_be_left_out_and_values_normalized():
    before = {"gone": 1, "threads": 1, "data": '"/old/a.csv"', "model": '"/old/a.pt"'}
    after = {"new": 1, "threads": 2, "data": '"/new/a.csv"', "model": '"/new/b.pt"'}
    changes = compare(before, after, shared_only=True, ignore=["threads"], normalize=without_folders)
    assert changes == [Change("model", '"/old/a.pt"', '"/new/b.pt"')]
