"""`accelshard pytest`, inside pytest. A process cannot change its devices, so a need has a group.

1. One worker, the collector, sees every device. Its `collection` says what the suite is.
2. The `registry` gives each case to one of the `groups`, whose `queues` share it out.
3. The `policy` decides which workers start and retire, and `leasing` gets their devices.
4. Each worker runs what it is sent in its `worker_loop`, and hands back what it lacks, or
   skips on its `first_try`.
5. `outcomes` reports each case once, or has it tried again with every device.
6. Workers mark their cases' `spans`, which give `footprints`. `attempts` acts on those.
7. A worker tells its `deadlines`, and its `self_check` after a failure. `containment` acts on
   those and on the devices' `health`, and a `termination` leaves a `post_mortem`.

`takeover` hands pytest's main loop to the `controller`, which ends when every case is accounted
for. Only `nodes`, `gateway` and `worker_loop` reach into xdist, execnet and pluggy.
"""
