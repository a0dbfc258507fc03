"""What tests really use of device memory. No figure is needed for a test to run.

1. A run starts one `sampler`, in a process of its own. `sampling` is the starter's side.
2. It asks a gauge, `nvml` or `fdinfo`, what each process holds, and `owners` whose lease that is.
3. It appends what has changed to the `trace`, which wrappers and front ends read.
4. `exhaustion` says whether a test ran out of memory, from the trace and the `messages` it knows.
5. `judgement` says whether a test kept to its size, and `advice` words what the figures show.
"""
