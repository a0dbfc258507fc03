"""`accelshard pytest`, inside pytest. A process cannot change its devices, so a need has a crew.

1. Workers start for the run's need. Each collects, and sends a `survey` of its cases.
2. The `roll` lists every case that any worker found, and gives each to one of the `crews`.
3. `staffing` asks the pool for leases, in the scheduler's order, and retires who is in the way.
4. A crew's `piles` say which case each of its workers runs next.
5. The `controller` passes reports on to pytest, and ends only when the roll is accounted for.

Only `nodes` knows how xdist and execnet start a process.
"""
