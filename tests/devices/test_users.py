"""Telling which processes use a device."""

import os

import pytest

from accelshard.base.processes import Process
from accelshard.devices.users import has_node_open

NODES = "nvidia0 nvidiactl nvidia-uvm kfd dri/renderD128 accel0 accel/accel1 vfio/12 dxg"
FILES = "accelerate/log accelshard/0 accel0.log nvidia/log nvidia-ml.log dri/notes kfd/log vfio/a.c"


@pytest.mark.parametrize("name", [*NODES.split(), *FILES.split()])
def test_a_node_is_told_from_a_file_in_a_folder_named_dev(tmp_path, name):
    (path := tmp_path / "dev" / name).parent.mkdir(parents=True)
    with path.open("w"):
        assert has_node_open(Process(entry=os.readlink("/proc/self"))) == (name in NODES.split())
