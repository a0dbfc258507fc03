"""Whatever a parser is given, it gives a result or a clear error."""

import re

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from accelshard.base.errors import Error
from accelshard.devices.masks import apply_masks, mask_variables, masks_in, write_masks
from accelshard.devices.simulation import simulate
from accelshard.devices.vendors.amd import parse_properties
from accelshard.needs import WHOLE, Need
from accelshard.needs.spelling import NEED_READERS
from accelshard.needs.tags import meaning_of
from accelshard.pool.ledger import Entry
from accelshard.rules import Exclusion, Rules, decode_rules, encode_rules, labels
from accelshard.rules.globs import glob_matches, glob_regex
from accelshard.wrapper.settings import read_settings


def near(*pieces):
    """Text made mostly of a grammar's own pieces, which gets further than random text does."""
    piece = st.sampled_from([*pieces, " ", "²", "٣", "9" * 5000]) | st.text(max_size=2)
    return st.lists(piece, max_size=8).map("".join)


@pytest.mark.parametrize("setting", [*NEED_READERS, "wait", "simulate", "ids", "min-devices"])
@given(text=near("0", "1", "10", ".", ",", "%", "GiB", "m", "x", "h100", "all", "sm", "-"))
def test_settings(setting, text):
    try:
        settings = read_settings({setting: text}, {}, Rules())
    except Error as error:
        assert re.fullmatch(f"--{setting}: .* is not valid", error.cause, re.S)  # noqa: PT017
        assert error.fix.startswith(("give", "write", "simulate"))  # noqa: PT017
    else:
        need = settings.need()
        assert 0 <= need.memory_share <= WHOLE
        assert settings.pool.wait >= 0
        assert Need.decode(need.encode()) == need


@pytest.mark.parametrize("spec", ["3xh100", "3xmi210", "4xv6e", "3xmax1100", "2xl4,2xmi210"])
@given(
    masks=st.dictionaries(
        st.sampled_from(mask_variables()),
        near("0", "1", "2", ",", "-", ".", "GPU-", "GPU-01", "0x"),
    ),
    ids=st.sampled_from(["auto", "index"]),
)
@example(masks={}, ids="auto")
@example(masks={}, ids="index")
def test_a_mask_written_inside_any_masks_shows_only_its_device(spec, masks, ids):
    devices = simulate(spec)
    # The one refusal that simulated devices can meet: MIG's old spelling.
    assume("MIG-GPU-" not in masks.get("CUDA_VISIBLE_DEVICES", ""))
    read = apply_masks(devices, masks)
    assert sorted(device.id for device in read) == sorted(device.id for device in devices)
    shown = [device for device in read if device.usable]
    assert masks or shown == devices
    for device in shown:
        inner = masks | write_masks([device], devices, masks, ids)
        assert [d.id for d in apply_masks(devices, inner) if d.usable] == [device.id]


def test_every_vendors_mask_is_taken_from_the_environment():
    masks = dict.fromkeys(mask_variables(), "0")
    assert masks_in(masks | {"HOME": "/"}) == masks


@pytest.mark.parametrize(
    ("spec", "variable"),
    [
        ("3xh100", "CUDA_VISIBLE_DEVICES"),
        ("3xmi210", "ROCR_VISIBLE_DEVICES"),
        ("3xmi210", "HIP_VISIBLE_DEVICES"),
        ("3xv6e", "TPU_VISIBLE_CHIPS"),
        ("3xmax1100", "ZE_AFFINITY_MASK"),
    ],
)
@given(indices=st.sets(st.integers(0, 2), min_size=1))
def test_a_plain_mask_shows_the_devices_that_it_lists(spec, variable, indices):
    read = apply_masks(simulate(spec), {variable: ",".join(map(str, indices))})
    assert {device.index for device in read if device.usable} == indices


@given(near("//", "@", "@@", "a", "/", ":", "...", "*", "all"), near("//", "a", ":", "@@x+"))
@example("//a", "")
def test_a_pattern_has_one_spelling_and_matches_only_labels(text, label):
    try:
        pattern = labels.normalize(text)
    except ValueError:
        return
    assert labels.normalize(pattern) == pattern
    assert pattern.isascii()
    assert "//" in label or not labels.matches(pattern, label)


packages = st.lists(st.sampled_from(["a", "ab", "b"]), max_size=3)
names = st.sampled_from(["a", "ab", "t"])


@given(packages, names, packages, names)
@example(["a"], "t", ["a"], "t")
@example(["a"], "t", ["ab"], "t")
def test_a_pattern_matches_the_labels_that_bazel_would(package, name, its_package, its_name):
    label = f"//{'/'.join(its_package)}:{its_name}"
    expected = {
        f"//{'/'.join(package)}:{name}": (package, name) == (its_package, its_name),
        f"//{'/'.join(package)}:all": package == its_package,
        f"//{'/'.join([*package, '...'])}": package == its_package[: len(package)],
        f"@other//{'/'.join([*package, '...'])}": False,
    }
    assert {text: labels.matches(labels.normalize(text), label) for text in expected} == expected


@given(st.text("ab.*?[]|(\\$", max_size=6), st.text("ab.[]|(\\$", max_size=6))
def test_a_glob_and_its_regular_expression_agree(glob, name):
    assert bool(re.search(glob_regex(glob), name)) == glob_matches(glob, name)


@given(near("simd_count", "\n", "12", "-1"))
def test_kfd_properties(text):
    assert all(value >= 0 for value in parse_properties(text).values())


@given(near("requires-gpu", "-sm", "90", "-only", ":", "2", "-amd"))
def test_tags(text):
    meaning = meaning_of(text)
    assert meaning is None or (text.startswith("requires-gpu") and meaning.gpus >= 0)


@given(near("format=1;", "uid=0;", "shares=", "a=", "5", ",", ";", "\\", "since=", "nan", "\n"))
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ledger_entries(text):
    shares = Entry.parse(f"{text}\n").shares_of(["device"])
    assert shares
    assert all(0 < share <= WHOLE for share in shares.values())


@given(st.text(st.characters()))
def test_any_label_survives_the_ledger(label):
    entry = Entry(format=1, uid=0, label=label, shares={"a": 1})
    assert Entry.parse(entry.encode() + "\n") == entry


@given(st.lists(st.text(min_size=1), min_size=1), st.text())
def test_any_rule_survives_its_journey_as_printable_ascii(cases, reason):
    rules = Rules(exclusions=(Exclusion(cases=tuple(cases), reason=reason),))
    text = encode_rules(rules)
    assert text.isascii()
    assert text.isprintable()
    assert decode_rules(text) == rules
