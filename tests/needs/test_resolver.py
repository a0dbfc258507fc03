"""One need, however and wherever it is stated."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelshard.base.errors import Error
from accelshard.devices.vendors import vendor, vendor_names
from accelshard.needs import ALL, WHOLE, Need, resolve
from accelshard.needs.spelling import parse_need, spell
from accelshard.needs.tags import implied_need

LAYERS = ["option", "variable", "marker", "file", "tag", "default"]
SEVERAL = Need(gpus=ALL, exclusive=True)


def need(**settings):
    return parse_need({key.replace("_", "-"): value for key, value in settings.items()}, str)


@pytest.mark.parametrize(
    "spellings",
    [
        [need(memory=size) for size in ("10GiB", "10240M", " 10 g", "10737418240b")],
        [need(memory=size) for size in ("25%", "25.00 %")],
        [need(min_capability=level) for level in ("8.0", 8, "SM80", "sm_80")],
        [need(arch=arch) for arch in ("sm90", " SM_90", "sm_90a", ["sm90", "sm90a"])],
        [need(arch=both) for both in ("sm90,gfx90a", "gfx90a, sm90", ("sm90", "GFX90A"))],
        [need(), need(exclusive="off")],
    ],
)
def test_spellings_of_one_need_are_one_value(spellings):
    assert len({resolve(file=each) for each in spellings}) == 1


@given(
    st.builds(
        Need,
        gpus=st.sampled_from([None, 0, 2, ALL]),
        exclusive=st.sampled_from([None, False, True]),
        vendor=st.sampled_from(["", "amd"]),
        min_capability=st.sampled_from([0, 75, 103]),
        arch=st.sampled_from([(), ("sm90",), ("gfx90a", "v5e")]),
        slots_per_device=st.integers(0, 64),
    ),
    st.builds(Need, memory_bytes=st.integers(1 << 20, 1 << 50))
    | st.builds(Need, memory_share=st.integers(0, WHOLE)),
)
def test_a_need_reads_back_as_it_was_spelled(rest, memory):
    stated = memory.over(rest)
    assert parse_need(spell(stated), str) == stated


def test_a_need_can_name_each_architecture_that_devices_prints():
    archs = {arch for name in vendor_names() for _, arch, _ in vendor(name).MODELS.values()}
    assert set(need(arch=[*archs, "7d55"]).arch) == archs | {"7d55"}


@pytest.mark.parametrize("typed", ["hopper", "a100", "4090", "t4", "9.0", 90, "sm", "", [], [None]])
def test_what_is_no_architecture_is_refused_rather_than_never_met(typed):
    with pytest.raises(Error, match="as `accelshard devices` does"):
        need(arch=typed)


@pytest.mark.parametrize("first", range(len(LAYERS)))
def test_the_first_layer_that_states_a_setting_wins(first):
    layers = {name: Need(gpus=n + 1) for n, name in enumerate(LAYERS) if n >= first}
    layers["default"] = layers["default"].replace(slots_per_device=3)
    assert resolve(**layers) == Need(gpus=first + 1, slots_per_device=3)


def test_a_size_replaces_a_percentage_and_off_replaces_on():
    lower = need(memory="50%", exclusive=1)
    assert resolve(option=need(memory="1G", exclusive=0), file=lower) == Need(memory_bytes=1 << 30)


@pytest.mark.parametrize(
    ("tags", "stated", "expected"),
    [
        ([], need(), need()),
        (["gpu"], need(), need(gpus=1)),
        (["no_gpu"], need(), need(gpus=0)),
        (["no_gpu"], need(vendor="nvidia"), need(vendor="nvidia")),
        (["jax_test_cpu"], need(min_capability=9), need(min_capability=9)),
        (["no_gpu"], need(arch="sm90"), need(arch="sm90")),
        (["multi_gpu"], need(), SEVERAL),
        (["multi_gpu", "requires-gpu-nvidia:2"], need(), need(gpus=2, exclusive=1)),
        (["multi_gpu"], need(memory="1G"), need(gpus="all", memory="1G")),
        (["requires-gpu-nvidia:2"], need(gpus=4), need(gpus=4)),
    ],
)
@pytest.mark.parametrize("layer", ["option", "variable", "marker", "file"])
def test_what_tags_imply_gives_way_to_what_is_stated(tags, stated, expected, layer):
    assert resolve(tag=implied_need(tags, SEVERAL), **{layer: stated}) == expected


def test_a_respelled_need_leaves_bazels_cache_key_alone(machine):
    keys = set()
    for size in ("10GiB", "10240M"):
        machine.write("accelshard.toml", f"[[need]]\ntargets = '//:t'\nmemory = '{size}'")
        keys.add(re.search("ACCELSHARD_RULES=.*need:.*", machine.ok("bazelrc"))[0])
    assert len(keys) == 1
