"""The engine's rules, written the slow and plain way: every nanosecond, look at every task."""

from dataclasses import dataclass


@dataclass
class Job:
    submit: int
    stream: int
    action: str
    duration: int
    resource: int | None = None
    units: int = 1
    flag: int | None = None
    limit: int = 0
    id: int | None = None
    ready: int = -1
    start: int = -1
    end: int = -1
    due: int | None = None
    failed: bool = False
    waiting_since: tuple | None = None


def simulate(jobs, priorities, capacities, depth, latency, horizon):
    """Fills in the jobs. One that finds its stream full gets no id."""
    flags, accepted = set(), []

    def release(job, now):
        job.due, job.failed, job.waiting_since = now + job.duration, False, None
        if job.action == "TAKE":
            flags.discard(job.flag)

    for now in range(horizon):
        for job in accepted:
            if job.end < 0 and job.due == now:
                job.end, job.waiting_since = now, None
                if job.action == "CLEAR" and not job.failed:
                    flags.discard(job.flag)
                if job.action == "SET" and not job.failed:
                    flags.add(job.flag)
                    waiters = [j for j in accepted if j.waiting_since and j.flag == job.flag]
                    for waiter in sorted(waiters, key=lambda j: j.waiting_since):
                        if job.flag in flags:
                            release(waiter, now)

        for job in accepted:
            is_head = all(other.end >= 0 for other in accepted[: job.id - 1] if other.stream == job.stream)
            if job.ready < 0 and is_head and now >= job.submit + latency:
                job.ready = now
                if job.action in ("WAIT", "TAKE"):
                    job.start = now
                    if job.flag in flags:
                        release(job, now)
                    else:
                        job.waiting_since, job.failed = (now, job.id), bool(job.limit)
                        job.due = now + job.limit if job.limit else None

        for resource, capacity in [(None, len(jobs)), *enumerate(capacities)]:
            mine = [job for job in accepted if job.resource == resource and job.action not in ("WAIT", "TAKE")]
            free = capacity - sum(job.units for job in mine if job.start >= 0 and job.end < 0)
            queue = [job for job in mine if job.ready >= 0 and job.start < 0]
            for job in sorted(queue, key=lambda j: (priorities[j.stream], j.ready, j.id)):
                if job.units > free:
                    break
                free -= job.units
                job.start, job.failed = now, 0 < job.limit < job.duration
                job.due = now + (job.limit if job.failed else job.duration)

        for job in jobs:
            if job.submit == now and sum(j.stream == job.stream and j.end < 0 for j in accepted) < depth:
                accepted.append(job)
                job.id = len(accepted)
