"""The variables that keep workers out of each other's way, and that plain pytest does not set.

A worker gets each unless the user has set it. One that is set to an empty value is left unset.
"""

from __future__ import annotations

from collections.abc import Iterator

from accelshard.results.journal import Journal

THREADS = "OMP_NUM_THREADS"
PORTS = ("MASTER_PORT", "PET_MASTER_PORT")  # for torch.distributed, and for torchrun
DEFAULTED = (THREADS, *PORTS)
_MANY_FAILURES = 5


def hints(journal: Journal, environ: dict[str, str]) -> Iterator[str]:
    """Name them if a failure does, or if most cases failed, as when a fixture forbids one."""
    given = [name for name in DEFAULTED if name not in environ]
    failures = [journal.results[test] for test in journal.failures]
    named = [name for name in given if any(name in each.message for each in failures)]
    have_most_failed = len(failures) >= max(_MANY_FAILURES, len(journal.results) / 2)
    if suspects := named or given * have_most_failed:
        yield (
            f"workers were given {', '.join(suspects)}, which plain pytest does not set; if the "
            f"suite objects, run it with an empty value, as in `{suspects[0]}= accelshard pytest`"
        )
