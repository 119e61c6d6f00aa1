"""What `ddprepro check` watches besides. These only read: no collective, no random number, no change to a tensor."""

from . import buffers, crossing, data, forwards, parameters, pickling, progress, steps, stopping, unused


def install() -> None:
    # The last one may end the process, so the others see each step first.
    for check in (progress, pickling, crossing, forwards, parameters, unused, buffers, data, steps, stopping):
        check.install()
