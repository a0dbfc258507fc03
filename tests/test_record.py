"""Records: immutable values with a stored form."""

import pytest

from accelshard.devices import Device
from accelshard.pool.ledger import Entry


def test_a_misspelt_field_is_refused():
    with pytest.raises(TypeError, match="no field memory"):
        Device(memory=1)
    with pytest.raises(TypeError, match="no field memory"):
        Device().replace(memory=1)


def test_a_record_cannot_be_changed():
    device = Device(index=1)
    with pytest.raises(AttributeError, match="cannot be changed"):
        device.index = 2
    with pytest.raises(AttributeError, match="cannot be changed"):
        del device.index
    assert device.index == 1


def test_equal_records_are_one_key():
    assert len({Device(id="a"), Device(id="a", name=""), Device(id="b")}) == 2


def test_a_later_releases_fields_are_skipped_and_shares_are_numbers():
    assert Entry.decode("shares=a=5,b=7;novelty=1") == Entry(shares={"a": 5, "b": 7})
