"""What `ddprepro check` watches besides. These only read: no collective, no random number, no change to a tensor."""

from . import (
    buffers,
    calls,
    completion,
    crossing,
    data,
    forwards,
    groups,
    native_calls,
    parameters,
    pickling,
    progress,
    steps,
    stopping,
    tally,
    unused,
    workers,
)


def install() -> None:
    for check in (progress, tally, groups, calls, native_calls, completion, workers):
        check.install()
    # The last one may end the process, so the others see each step first.
    for check in (pickling, crossing, forwards, parameters, unused, buffers, data, steps, stopping):
        check.install()
