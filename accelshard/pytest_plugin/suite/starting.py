"""What a worker is told as it starts: its variables, its input and the streams that it is lent."""

from __future__ import annotations

import os

from accelshard.devices.masks import mask_variables
from accelshard.pool.capacity import cores
from accelshard.pytest_driver.worker_defaults import THREADS
from accelshard.pytest_plugin.suite.collecting import WorkerInput
from accelshard.pytest_plugin.suite.environment import Environment
from accelshard.pytest_plugin.suite.footprints import Footprints
from accelshard.pytest_plugin.suite.nodes import Node
from accelshard.pytest_plugin.suite.rendezvous import Ports
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.suite.terminal import Streams


class Starter:
    def __init__(
        self, run: Run, environment: Environment, footprints: Footprints, streams: Streams
    ) -> None:
        self._run, self._environment, self._footprints = run, environment, footprints
        self._input = WorkerInput.of(run.config, run.settings)._replace(
            mask_variables=mask_variables(),
            takes_turns=run.takes_turns,
            streams=streams,
            is_part=run.is_part,
        )

    def start(self, node: Node) -> None:
        worker = node.worker
        if node.lease and (names := self._environment.withheld()):
            self._run.say(
                "warning: pytest's main process sees no device here, so workers do not inherit "
                f"{', '.join(sorted(names))} from its hooks; pass them in `workerinput`"
            )
        settings, late = self._environment.for_worker(
            worker.group.need, node.lease, self._run.settings, self._defaults_for(node)
        )
        given = self._input._replace(
            stacks_file=node.stacks_file,
            is_collector=worker.is_collector,
            paths=sorted(worker.queue.files or ()),
            late_variables=tuple(late.items()),
            samples=self._footprints.start_sampler() if node.lease else "",
        )
        node.start(settings, given)

    def _defaults_for(self, node: Node) -> dict[str, str]:
        """Give the variables that keep workers out of each other's way."""
        run, node.ports = self._run, Ports()
        if not node.ports.variables:
            run.say("warning: no port is free for a worker, so its ranks may meet another's")
        # It may be a conftest's default, which would give way to ours in the worker.
        if run.takes_turns or THREADS in os.environ:
            return node.ports.variables
        threads = max(1, cores(run.settings.pool.sysroot) // run.cap.number)
        return node.ports.variables | {THREADS: str(threads)}
