"""Runs the command and its reference, makes them alike, and confirms a difference before it is reported."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ddprepro.compare import inputs, model_matching, obstacles, planning, resume
from ddprepro.compare.details import compare_details
from ddprepro.compare.doubts import Unlike
from ddprepro.compare.first_difference import Difference, Outcome, find_first_difference, is_small
from ddprepro.compare.gradient_causes import harmless_factor
from ddprepro.compare.obstacles import NotComparable
from ddprepro.compare.options import CompareOptions
from ddprepro.compare.report import CompareDetails, ComparedRun, CompareReport
from ddprepro.compare.run_pair import RunPair
from ddprepro.compare.runner import Analyser, Run, Runner
from ddprepro.compare.summary import build_report
from ddprepro.masking import Masker
from ddprepro.probe.replay.formats import Plan
from ddprepro.text import counted

_MAX_REVISIONS = 3


@dataclass
class _Comparison:
    options: CompareOptions
    runner: Runner
    notify: Callable[[str], None]
    _last: tuple[RunPair, Outcome] | None = None

    def run_first(self, runs_to_end: bool = False) -> Run:
        options, steps = self.options, self.options.steps
        length = "to its end" if runs_to_end or not steps else f"for {counted(steps, 'step')}"
        after = " after its checkpoint" if options.mode == "resumed" and steps and not runs_to_end else ""
        self.notify(f"ddprepro: Running the command {length}{after}.")
        (first,) = self.runner.run(options.first, replace(planning.plan_first_run(options), runs_to_end=runs_to_end))
        obstacles.require_training(first, "the command", options)
        if options.mode == "one_rank":
            obstacles.require_one_rank_form(first.log, options)
        if options.mode == "resumed":
            obstacles.require_checkpoint(first.log)
        return first

    def _run_second(self, first: Run, *plans: Plan) -> list[Run]:
        runs = self.runner.run(self.options.second, *plans, start_from=first.saved_files)
        for run in runs:
            obstacles.require_training(run, self.options.second_name, self.options)
        return runs

    def _run_perturbed(self, first: Run, plan: Plan, size: float) -> Run:
        direction = "with slightly changed weights" if size > 0 else "with the opposite changes"
        self.notify(f"ddprepro: Running {self.options.second_name} {direction}, to measure the rounding noise.")
        return self._run_second(first, replace(plan, perturbation=size))[0]

    def _run_pair(self, first: Run, plan: Plan) -> RunPair:
        """Run the second command and its perturbed run. Two single CPU ranks need no more than the command did."""
        is_on_cpu = first.log.ranks[0].steps[1].is_on_cpu
        is_parallel = plan.has_one_rank and is_on_cpu and self.runner.sandboxes.has_overlay
        size = planning.perturbation(first.log.precision)
        where = " on one rank" if plan.has_one_rank else ""
        again = ", and again with slightly changed weights to measure the rounding noise" if is_parallel else ""
        self.notify(f"ddprepro: Running {self.options.second_name}{where}{again}.")
        second, *perturbed = self._run_second(first, plan, *([replace(plan, perturbation=size)] if is_parallel else []))
        return RunPair(self.options, first.log, second.log, plan, [run.log for run in perturbed])

    def _with_noise(self, first: Run, pair: RunPair) -> RunPair:
        return pair if pair.perturbed else pair.with_perturbed(self._run_perturbed(first, pair.plan, pair.rounding).log)

    def _resume(self, first: Run) -> tuple[Run, RunPair]:
        """Run the resumed command, and number its steps as the first run does.

        If the first checkpoint is not the one that it needs, the first command is run to its end.
        """
        saves = resume.checkpoints(first.log)
        copied = next((saved for saved in saves if saved.step + 1 == first.copied_at), saves[-1])
        expected = copied.step + 1
        try:
            pair = self._run_pair(first, planning.plan_second_run(self.options, first.log, expected))
            lacks_file = not pair.second.notes("loaded") and expected not in resume.steps_with_same_weights(
                first.log, pair.second
            )
        except NotComparable as error:
            lacks_file = bool(error.run and "No such file" in error.run.recording.deciding_node.stderr)
            if first.plan.runs_to_end and error.run and not error.run.recording.deciding_node.returncode:
                obstacles.require_step_after(first.log, copied.step)
            if not lacks_file or first.plan.runs_to_end:
                raise
        if lacks_file and not first.plan.runs_to_end:
            self.notify("ddprepro: The resumed command did not load the first checkpoint, so it may need a later one.")
            return self._resume(self.run_first(runs_to_end=True))
        model_matching.require_same_model(first.log, pair.second, self.options)
        step = resume.resume_step(first.log, pair.second, expected)
        obstacles.require_step_after(first.log, step - 1)
        is_saved_in_background = not all(saved.is_from_main_thread for saved in saves)
        if is_saved_in_background and step not in resume.steps_with_same_weights(first.log, pair.second):
            raise NotComparable(
                "The job saves its checkpoint in another thread, so ddprepro cannot tell which step it belongs to."
            )
        return first, pair if step == expected else self._run_pair(
            first, planning.plan_second_run(self.options, first.log, step)
        )

    def _run_reference(self, first: Run) -> tuple[Run, RunPair]:
        """Run the reference, and again if that run shows how to give it the first weights or the data."""
        pair = self._run_pair(first, planning.plan_second_run(self.options, first.log))
        renamed = model_matching.renamed_like_second_run(first.log, pair.second)
        first = replace(first, log=renamed or first.log)
        splits = {} if renamed else model_matching.splits_of_second_run(first.log, pair.second)
        if renamed or splits:
            self.notify("ddprepro: The runs name or split their parameters differently, so those are matched.")
            pair = self._run_pair(first, replace(planning.plan_second_run(self.options, first.log), own_splits=splits))
        model_matching.require_same_model(first.log, pair.second, self.options)
        steps = [step for number in pair.step_numbers for step in first.log.step(number)]
        is_unlike = any(inputs.unlike_input(first.log, pair.second, number, False) for number in pair.step_numbers)
        if self.options.mode == "against" and (is_unlike or any(step.draws for step in steps)):
            self.notify("ddprepro: The reference needs the command's batches or random numbers, so they are replayed.")
            pair = self._run_pair(first, planning.with_data_of_first_run(pair.plan, first.log, pair.second))
        return first, pair

    def _next_plan(self, pair: RunPair, outcome: Outcome) -> Plan | None:
        if isinstance(outcome.ending, Unlike):
            return planning.revise(pair.plan, pair.first, pair.second, outcome.ending.is_about_inputs)
        factor = outcome.ending and pair.plan.loss_factor == 1 and harmless_factor(pair, outcome.ending)
        return replace(pair.plan, loss_factor=factor) if factor else None

    def _make_alike(self, first: Run, pair: RunPair) -> RunPair:
        """Revise the plan while the runs are unlike. That does not need the noise to be measured yet."""
        best, most_steps = pair, 0
        for revisions in range(_MAX_REVISIONS + 1):
            outcome = self._outcome(pair)
            if outcome.steps >= most_steps or not isinstance(outcome.ending, Unlike):
                best, most_steps = pair, outcome.steps
            if revisions == _MAX_REVISIONS or not (plan := self._next_plan(pair, outcome)):
                break
            self.notify("ddprepro: The two runs did not get the same data, so ddprepro tries another way to give it.")
            try:
                pair = self._run_pair(first, plan)
            except NotComparable:  # The job does not work with the replaced data.
                break
        return best

    def _outcome(self, pair: RunPair) -> Outcome:
        """Return the outcome of a pair. The last one is kept, because a long run takes a while to go through."""
        if not self._last or self._last[0] is not pair:
            self._last = pair, find_first_difference(pair)
        return self._last[1]

    def _needs_confirmation(self, pair: RunPair, difference: Difference) -> bool:
        is_first_step = difference.step == pair.step_numbers[0]
        if not difference.measurements or (is_first_step and difference.what in ("weights", "optimizer_state")):
            return False
        return not is_first_step or difference.what == "update" or is_small(pair, difference)

    def run(self) -> tuple[Run, RunPair, Outcome]:
        first = self.run_first()
        if self.options.mode == "resumed":
            first, pair = self._resume(first)
        else:
            first, pair = self._run_reference(first)
        pair = self._with_noise(first, self._make_alike(first, pair))
        outcome = self._outcome(pair)
        if isinstance(outcome.ending, Difference) and self._needs_confirmation(pair, outcome.ending):
            pair = pair.with_perturbed(self._run_perturbed(first, pair.plan, -pair.rounding).log)
            outcome = find_first_difference(pair)
        return first, pair, outcome


def compare(options: CompareOptions, notify: Callable[[str], None], analyser: Analyser) -> CompareReport:
    """Compare the runs. Secrets in the commands and in the environment are masked in the report."""
    with Runner.open(options.first.cwd, notify, analyser) as runner:
        try:
            first, pair, outcome = _Comparison(options, runner, notify).run()
            checked_first = analyser()(first.recording)
            report = build_report(pair, outcome, checked_first)
            details = compare_details(pair, outcome, report)
            details = replace(details, frames=details.frames + checked_first.details.frames)
        except NotComparable as error:
            checked = analyser()(error.run.recording) if error.run else None
            findings = checked.findings if checked else []
            report = CompareReport(
                "not_comparable", findings=findings, not_compared=[str(error)], reason=str(error), failed_run=checked
            )
            details = CompareDetails(frames=checked.details.frames if checked else [])
    masker = Masker([*options.first.command, *options.second_words], options.first.variables)
    runs = [
        ComparedRun(options.first_name, masker.command(options.first.command)),
        ComparedRun(options.second_name, [] if options.mode == "one_rank" else masker.command(options.second_words)),
    ]
    report = masker.fields(replace(report, details=replace(details, runs=runs)))
    return replace(
        report,
        reason=report.reason and masker.text(report.reason),
        not_compared=masker.fields(report.not_compared, is_text=True),
    )
