"""What the Flight Recorder dump of one rank says about the calls that it had issued, and that had not completed."""

from dataclasses import dataclass

from ddprepro.probe.protocol import Frame


@dataclass(frozen=True)
class UnfinishedCall:
    """A collective, a send or a receive that a rank had issued, and that had not completed."""

    group: str  # torch's name of the process group
    operation: str
    number: int  # A process group counts its collectives, and separately its batches of sends and receives.
    peer: int | None  # the global rank at the other end of a send or a receive
    is_on_device: bool  # False under gloo
    is_started: bool  # torch records the start on the device only if TORCH_NCCL_ENABLE_TIMING is set
    in_backward: bool
    frame: Frame | None  # the innermost frame of the user's code


@dataclass(frozen=True)
class DumpedGroup:
    """A process group, as one rank's dump describes it."""

    description: str  # the name that the job gave it, such as "TENSOR_MODEL_PARALLEL_GROUP"; it may be empty
    members: list[int]
    last_issued: int  # the number of the rank's latest collective, or 0 if the dump shows none
    is_exact: bool  # False if that number is from the group's status, and so may be the number of a send or a receive
    is_overdue: bool = False  # The rank has gone on to other groups at a point where it always called this one before.


@dataclass(frozen=True)
class DumpedRank:
    """The state of one rank when its dump was written."""

    rank: int
    unfinished: list[UnfinishedCall]  # in the order in which the rank issued them
    groups: dict[str, DumpedGroup]  # by torch's name
