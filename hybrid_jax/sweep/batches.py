"""Which runs train together, in which job, and from which step."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import jax

from hybrid_jax.options import ConfigError
from hybrid_jax.sweep.plan import Job

# A larger ensemble gains nothing on one device, and each member holds a lock's file open.
_MEMBERS_FOR_A_DEVICE, _MOST_MEMBERS = 64, 512


def of_shard(jobs: Sequence[Job], index: int, count: int) -> list[Job]:
    """An even, unbroken share of the runs, in jobs that are each at most one ensemble."""
    total = sum(len(job.members) for job in jobs)
    if not 0 <= index < count <= total:
        raise ConfigError(f"Need 0 ≤ shard < shards ≤ the {total} runs; got {index} and {count}.")
    most, parts, passed = min(_MEMBERS_FOR_A_DEVICE * jax.device_count(), _MOST_MEMBERS), [], 0
    for job in jobs:
        own = [x for n, x in enumerate(job.members, passed) if n * count // total == index]
        passed, pieces = passed + len(job.members), -(-len(own) // most)
        for piece in range(pieces):  # Of near sizes, so that few programs compile.
            members = own[piece * len(own) // pieces : (piece + 1) * len(own) // pieces]
            parts.append(dataclasses.replace(job, members=tuple(members)))
    return parts


def by_starting_step(saved: Mapping[int, Sequence[int]], interval: int) -> dict[int, list[int]]:
    """Groups members by where they resume, given the steps that each has saved.

    A kill between two members' saves leaves one a checkpoint ahead. It steps back, so that the
    ensemble stays whole: its batches are then padded as before, and round as before.
    """
    latest = {member: max(steps, default=0) for member, steps in saved.items()}
    groups, behind = collections.defaultdict(list), set(latest.values())
    for member, steps in saved.items():
        before = max((step for step in steps if step < latest[member]), default=0)
        joins = before in behind and latest[member] - before <= interval
        groups[before if joins else latest[member]].append(member)
    return dict(groups)
