"""Running and judging one script, warm where that is allowed."""

import contextlib
import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

from ddprepro.catalog.record import Expectation, ExpectError, ExpectExit, ExpectHang, ExpectWrongResult
from ddprepro.errors import Interrupted, NodeLost
from ddprepro.reproduce.execution import Limits, Peers, execute
from ddprepro.reproduce.launch.placement import missing_requirement
from ddprepro.reproduce.launch.plan import Plan
from ddprepro.reproduce.launch.warm import WarmServer
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.patterns import SlowPattern
from ddprepro.reproduce.scheduling.logs import LogFolder
from ddprepro.reproduce.verdicts.judge import Judged, acceptable, could_not_run, judge_script, not_run

_SECONDS_TO_PROVE_A_HANG = 1.2
# A hang that nobody declared fails the case, so it gets every chance to come loose.
_SECONDS_TO_PROVE_A_SURPRISE = 10.0


def _seconds_to_prove(expected: Expectation | None) -> float:
    match expected:
        case ExpectHang():
            return _SECONDS_TO_PROVE_A_HANG
        case ExpectError() | ExpectExit():  # the ranks may be meant to wait until torch gives up
            return math.inf
        case ExpectWrongResult() | None:
            return _SECONDS_TO_PROVE_A_SURPRISE


def deadlock_after(possible: Iterable[Expectation | None]) -> float:
    """For a script that may do any of several things. A declared hang decides, and otherwise the longest wait."""
    seconds = list(map(_seconds_to_prove, possible))
    return _SECONDS_TO_PROVE_A_HANG if _SECONDS_TO_PROVE_A_HANG in seconds else max(seconds)


@dataclass
class ScriptRunner:
    options: RunOptions
    logs: LogFolder
    peers: Peers
    server: WarmServer | None = None
    stop: threading.Event = field(default_factory=threading.Event)
    _gpus: threading.Lock = field(default_factory=threading.Lock)

    def run(self, plan: Plan) -> Judged:
        if missing := missing_requirement(plan.case, plan.script, plan.interpreter, plan.placement):
            return not_run(plan, missing)
        if not (self.server and plan.can_start_warm):
            return self._attempt(plan, None)
        warm = self._attempt(plan, self.server)
        if warm.result.outcome not in ("unexpected", "error") or warm.result.start == "cold":
            return warm
        cold = self._attempt(plan, None, keep_logs=True)
        if cold.verdict != warm.verdict:
            cold.result.warm_disagreement = warm.result.seen
            cold.result.logs += warm.result.logs
        return cold

    def _attempt(self, plan: Plan, server: WarmServer | None, keep_logs: bool = False) -> Judged:
        name = plan.script.name + ("-warm" if server else "")
        stem = self.logs.path / f"torch-{plan.interpreter.torch}" / plan.case.id / name
        limits = Limits(self.options.seconds_per_script, deadlock_after(acceptable(plan).values()), self.stop)
        takes_turns = plan.placement.exclusive or (plan.placement.gpus and self.options.jobs is None)
        with self._gpus if takes_turns else contextlib.nullcontext():
            if self.stop.is_set():
                raise Interrupted
            try:
                judged = judge_script(plan, execute(plan, stem, limits, self.peers, server))
            except (OSError, SlowPattern) as error:
                if plan.placement.nodes > 1:  # the others would wait for this node's evidence for ever
                    raise NodeLost(f"this node could not run {plan.case.id}: {error}") from None
                return could_not_run(plan, str(error))
        judged.result.logs = self.logs.settle(stem, wanted=keep_logs or judged.result.outcome == "unexpected")
        return judged
