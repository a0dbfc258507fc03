"""The scheduler driven through time, with no processes and no clock."""

from dataclasses import dataclass, field

from accelshard.needs import WHOLE
from accelshard.pool.placement import Ticket
from accelshard.pool.schedule import lease_for, schedule


@dataclass(eq=False)
class Job:
    ticket: Ticket
    arrives: float
    lasts: float
    started: float | None = None
    turn: int = 0  # its place among the starts
    devices: list = field(default_factory=list)

    @property
    def ended(self):
        return self.started + self.lasts


def ticket(devices, count=1, share=WHOLE, **fields):
    return Ticket(count=count, acceptable={device.id: share for device in devices}, **fields)


def play(devices, jobs, in_view=None):
    """Run the jobs, which are in order of arrival. At most `in_view` wait or run at once."""
    for number, job in enumerate(jobs, 1):
        job.ticket = job.ticket.replace(name=f"{number:05}", arrival=number)
    coming, waiting, running = list(jobs), {}, []
    now = turn = 0
    while coming or waiting:
        running = [(job, lease) for job, lease in running if job.ended > now]
        while coming and coming[0].arrives <= now and len(waiting) + len(running) != in_view:
            job = coming.pop(0)
            waiting[job.ticket.name] = job
        leases = [lease for _, lease in running]
        for decision in schedule(devices, leases, [job.ticket for job in waiting.values()], now):
            if decision.devices:
                job = waiting.pop(decision.ticket.name)
                turn += 1
                job.started, job.turn, job.devices = now, turn, list(decision.devices)
                running.append((job, lease_for(job.ticket, job.devices, now)))
        assert running or not waiting, "tickets wait on an idle host"
        arrivals = [job.arrives for job in coming[:1] if job.arrives > now]
        now = min([job.ended for job, _ in running] + arrivals, default=now)
    return jobs
