"""Running and judging one script, warm where that is allowed."""

import contextlib
import threading
from dataclasses import dataclass, field

from ddprepro.catalog.record import ExpectError, ExpectExit, ExpectHang
from ddprepro.environment.placement import missing_requirement
from ddprepro.errors import Interrupted, NodeLost
from ddprepro.launch.plan import Plan
from ddprepro.launch.warm import WarmServer
from ddprepro.patterns import SlowPattern
from ddprepro.running.logs import LogFolder
from ddprepro.running.options import RunOptions
from ddprepro.supervise.execution import Limits, Peers, execute
from ddprepro.verdict.judge import Judged, acceptable, could_not_run, judge_script, not_run

_SECONDS_TO_PROVE_A_HANG = 1.2
# A hang that nobody declared fails the case, so it gets every chance to come loose.
_SECONDS_TO_PROVE_A_SURPRISE = 10.0


def _deadlock_after(plan: Plan) -> float | None:
    expected = acceptable(plan).values()
    if any(isinstance(one, ExpectHang) for one in expected):
        return _SECONDS_TO_PROVE_A_HANG
    return None if any(isinstance(one, ExpectError | ExpectExit) for one in expected) else _SECONDS_TO_PROVE_A_SURPRISE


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
        limits = Limits(self.options.seconds_per_script, _deadlock_after(plan), self.stop)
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
