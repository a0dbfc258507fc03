"""`accelshard pytest`, inside pytest. A process cannot change its devices, so a need has a crew.

1. Workers start for the run's need. Each collects, and sends a `survey` of its cases.
2. The `roll` lists every case that any worker found. The `judge` gives each to one of the `crews`.
3. `staffing` asks the pool for leases, in the scheduler's order, and retires who is in the way.
4. A crew's `piles` say which case each of its workers runs next.
5. `outcomes` and `departures` enter what workers report, and how they end, against the roll.
6. Workers mark their cases' `spans`, which give `footprints`. `attempts` acts on those.

`takeover` hands pytest's main loop to the `controller`, which ends when the roll is accounted for.
Only `nodes` knows how xdist and execnet start a process.
"""
