"""Runs and judges one script, with a warm start where that is possible."""

import contextlib
import math
import threading
from collections.abc import Collection
from dataclasses import dataclass, field

from ddprepro.catalog.case_toml_schema import Expectation, ExpectError, ExpectExit, ExpectHang
from ddprepro.errors import Interrupted, NodeLost
from ddprepro.reproduce.execution import PeerNodes, ScriptLimits, execute_script
from ddprepro.reproduce.launch.command_line import LaunchPlan
from ddprepro.reproduce.launch.placement import missing_requirement
from ddprepro.reproduce.launch.warm_server import WarmServer
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.scheduling.log_folder import LogFolder
from ddprepro.reproduce.timed_regex import PatternTimeout
from ddprepro.reproduce.verdicts import judge

_EXPECTED_DEADLOCK_SECONDS = 1.2
# An unexpected deadlock fails the case, so the ranks get more time to continue.
_UNEXPECTED_DEADLOCK_SECONDS = 10.0


def deadlock_seconds(possible: Collection[Expectation | None]) -> float:
    """Return for how many seconds all ranks must be blocked to prove a deadlock, given what the script may do."""
    if any(isinstance(expected, ExpectHang) for expected in possible):
        return _EXPECTED_DEADLOCK_SECONDS
    if any(isinstance(expected, ExpectError | ExpectExit) for expected in possible):
        return math.inf  # the expected failure may be one of torch's own timeouts
    return _UNEXPECTED_DEADLOCK_SECONDS


@dataclass
class ScriptRunner:
    """Runs the scripts of one suite. It may be called from several threads."""

    options: RunOptions
    logs: LogFolder
    peers: PeerNodes = field(default_factory=PeerNodes)
    server: WarmServer | None = None
    stop: threading.Event = field(default_factory=threading.Event)
    _gpu_lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self, plan: LaunchPlan) -> judge.JudgedScript:
        """Run and judge a script. If a warm start gives an unexpected result, repeat it with a cold start."""
        if missing := missing_requirement(plan.case, plan.script, plan.interpreter, plan.placement):
            return judge.skipped_result(plan, missing)
        if not (self.server and plan.can_start_warm):
            return self._run_once(plan, None)
        warm = self._run_once(plan, self.server)
        if warm.result.outcome not in ("unexpected", "error") or warm.result.start == "cold":
            return warm
        cold = self._run_once(plan, None, keep_logs=True)
        if cold.verdict != warm.verdict:
            cold.result.warm_disagreement = warm.result.seen
            cold.result.logs += warm.result.logs
        return cold

    def _run_once(self, plan: LaunchPlan, server: WarmServer | None, keep_logs: bool = False) -> judge.JudgedScript:
        name = plan.script.name + ("-warm" if server else "")
        stem = self.logs.path / f"torch-{plan.interpreter.torch}" / plan.case.id / name
        deadlock_after = deadlock_seconds(judge.accepted_behaviours(plan).values())
        limits = ScriptLimits(self.options.seconds_per_script, deadlock_after, self.stop)
        needs_gpu_lock = plan.placement.exclusive or (plan.placement.gpus and self.options.jobs is None)
        with self._gpu_lock if needs_gpu_lock else contextlib.nullcontext():
            if self.stop.is_set():
                raise Interrupted
            try:
                judged = judge.judge_script(plan, execute_script(plan, stem, limits, self.peers, server))
            except (OSError, PatternTimeout) as error:
                if plan.placement.nodes > 1:  # the other nodes would wait forever for this node's evidence
                    raise NodeLost(f"this node could not run {plan.case.id}: {error}") from None
                return judge.error_result(plan, str(error))
        judged.result.logs = self.logs.keep_or_delete(stem, keep=keep_logs or judged.result.outcome == "unexpected")
        return judged
