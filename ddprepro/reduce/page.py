"""Writes the README.md of a reduced case, which can be pasted into a forum."""

import re
import shlex

from ddprepro.reduce.case_folder import CaseDraft
from ddprepro.reduce.marks import SCRATCH_FOLDER
from ddprepro.reduce.program import SCRIPT
from ddprepro.reproduce.launch.command_line import fill_in_cells
from ddprepro.text import printable

_LIBRARY_FOLDER = re.compile(
    r"[^\s\"']*/(?:(?:site|dist)-packages|lib(?:64)?/python3[\d.]*t?(?!\d|\.\d|/(?:site|dist)-))/"
)


def _fence(text: str, shortest: int) -> str:
    """Return a run of backticks that the text does not have, so that the text cannot end the code block."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text.strip(chr(10))}\n{_fence(text, 3)}"


def _span(text: str) -> str:
    text = " ".join(text.split())
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def _how_to_run(draft: CaseDraft) -> list[str]:
    program = draft.program
    variables = dict(program.env)
    if program.rendezvous_env and program.launcher != "torchrun":
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": str(program.ranks)}
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    if program.launcher == "notebook":
        start = [f"Start Jupyter or IPython with {_span(' '.join(assignments))}."] if assignments else []
        if not program.cells:
            return [*start, f"Run the code of `{SCRIPT}` in a notebook. Each `# %%` starts a new cell."]
        cells = fill_in_cells(program.cells, SCRIPT, program.args, "python")
        return [*start, "Run this in one Jupyter or IPython session:", *(_block(cell, "python") for cell in cells)]
    launcher = f"torchrun --nproc_per_node={program.ranks}" if program.launcher == "torchrun" else "python"
    command = " ".join([*assignments, launcher, shlex.join([SCRIPT, *program.args])])
    if draft.symptom.kind != "finding":
        return ["Run this command:", _block(command, "sh")]
    steps = f"--steps {program.steps} " if program.steps else ""
    checked = f"ddprepro check {steps}-- {'env ' if assignments else ''}{command}"
    return ["Run the script under `ddprepro check`, which reports the fault:", _block(checked, "sh")]


def render_page(draft: CaseDraft, failure: str, versions: list[str], needs: list[str], notes: list[str]) -> str:
    """Return the page. Text from the user's job is only ever inside code spans and code blocks."""
    failure = SCRATCH_FOLDER.sub("", _LIBRARY_FOLDER.sub("", failure))
    failure = re.sub(
        r"(?m)  # (?:ddprepro mark \d+|a rank hangs here.*|\w+ is raised here|check reports \w+ here)", "", failure
    )
    parts = [f"# {_span(draft.title)}", "## Script"]
    for path, text in draft.files.items():
        parts += [f"{_span(path)}:", _block(text, "python" if path.endswith(".py") else "text")]
    parts += ["## Command", *_how_to_run(draft)]
    if needs:
        parts.append(f"The script also needs these files, which are not included: {', '.join(map(_span, needs))}.")
    parts += ["## Symptom", _block(printable(draft.scrubber.text(failure)), "text"), *notes]
    parts += ["## Versions", "\n".join(f"- {_span(draft.scrubber.text(version))}" for version in versions)]
    return "\n\n".join(parts) + "\n"
