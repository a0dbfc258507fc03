"""A stand-in GPU of 16 GiB, with 8 slots, whose memory tests can use through vram.py."""

import shutil
import sys
import textwrap
from pathlib import Path

MIB = 1 << 20
SIZE_MIB = 16384


class Gpus:
    def __init__(self, machine):
        self.machine = machine
        # Where Bazel's sandbox can write.
        machine.driver = machine.state.parent / "driver"
        self.folder = machine.driver / "memory"
        self.folder.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("vram.py"), self.folder)
        (self.folder / "size").write_text(str(SIZE_MIB))
        (self.folder / "looks").touch()
        self.install()

    def install(self, *gpus, **driver):
        return self.machine.nvidia(*({"mib": SIZE_MIB} | gpu for gpu in gpus or [{}]), **driver)

    def program(self, code):
        """A command that runs Python code, with all of vram.py at hand."""
        prelude = f"import os, sys; sys.path.append({str(self.folder)!r})\nfrom vram import *\n"
        return [sys.executable, "-S", "-c", prelude + textwrap.dedent(code)]

    def peaks(self):
        """In MiB, by label, of the latest runs."""
        peaks = {run["label"]: run["peak_memory_bytes"] for run in self.machine.runs()}
        return {label: peak and peak // MIB for label, peak in peaks.items()}

    def leased(self):
        """In MiB, by label, of the latest runs."""
        runs = self.machine.runs()
        return {run["label"]: round(run["leased_memory_bytes"] / MIB) for run in runs}

    def tell(self, event):
        (self.folder / event).touch()

    def collide(self, should=True):
        """Whether the next run's `hog` and `victim` wait for each other."""
        for event in ("collide", "full", "tried"):
            (self.folder / event).unlink(missing_ok=True)
        if should:
            self.tell("collide")
