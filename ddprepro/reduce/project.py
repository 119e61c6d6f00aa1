"""Turns what the user's command ran into the first Program: one folder with the script and its modules."""

import importlib.util
import json
import os
import re
import tokenize
from dataclasses import dataclass, replace
from pathlib import Path

import libcst as cst

from ddprepro.errors import UsageError
from ddprepro.masking import Masker
from ddprepro.probe.reduction.source_log import SourceRun, Start
from ddprepro.process.environment_variables import PROBE_FOLDER
from ddprepro.reduce import marks
from ddprepro.reduce.first_run import ADDED_VARIABLES, FirstRun
from ddprepro.reduce.layout import without_comments
from ddprepro.reduce.options import ReduceOptions
from ddprepro.reduce.program import SCRIPT, Program
from ddprepro.reduce.symptom import Target
from ddprepro.reduce.syntax import Change, code_of, parse, remove, replace_with
from ddprepro.text import one_line

MAX_LINES = 20_000
_MAX_RANKS = 64
# torch reads these when it is imported or when it starts a backend, so a warm start cannot show that one is needed.
READ_AT_IMPORT = re.compile(r"(TORCH|PYTORCH|NCCL|GLOO|CUBLAS|CUDA_LAUNCH)")
_SET_BY_LAUNCHER = re.compile(r"((LOCAL|GROUP|NODE|ROLE)_)?(RANK|WORLD_SIZE|NAME)$|MASTER_|TORCHELASTIC_|DDPREPRO_")
_OF_THIS_MACHINE = re.compile(
    r"(_|PATH|HOME|USER|(OLD)?PWD|SHLVL|TMPDIR|CUDA_VISIBLE_DEVICES|\w+_(IFNAME|DIR))$|PYTHON|LD_"
)
_LOCAL_RANK_ARGUMENT = re.compile(r"--local[-_]rank(?==\d+$)")


@dataclass(frozen=True)
class Project:
    """The user's job, as `reduce` starts from it."""

    program: Program
    target: Target
    python: str
    cwd: Path
    inherited_variables: dict[str, str]  # those of the job's variables that a case does not set
    masker: Masker  # It masks what the first run has masked, so that messages can be compared.
    original_files: list[str]
    line_count: int
    file_count: int


def _find_start(run: FirstRun) -> tuple[SourceRun, Start]:
    """Return the last script that the command started, or else the last cell of its notebook."""
    scripts = [entry for entry in run.sources if entry.path and entry.start]
    for entry in reversed(scripts or run.sources):
        if entry.start:
            return entry, entry.start
    last_line = one_line(run.recording.deciding_node.stderr.strip().rpartition("\n")[2])
    raise UsageError(f"the command failed before it ran any Python script or notebook of yours: {last_line}")


def _read_source(path: str) -> str:
    try:
        with tokenize.open(path) as file:
            return file.read()
    except (SyntaxError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path} as Python source: {one_line(str(error))}") from None


def _new_path(entry: SourceRun, cwd: Path) -> str:
    """Return a module's path in the program, at which its name can be imported without any PYTHONPATH."""
    path = Path(str(entry.path))
    if entry.module not in ("__main__", "__mp_main__"):
        return entry.module.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")
    return str(path.relative_to(cwd)) if path.is_relative_to(cwd) else path.name


def _adapted_to_new_path(text: str, entry: SourceRun, new_path: str, cwd: Path) -> str:
    """Rewrite what depends on a file's place: relative imports, __file__, and changes of sys.path."""
    tree, path = parse(text), Path(str(entry.path))
    changes: dict[cst.CSTNode, Change] = {}
    for statement in tree.find(cst.ImportFrom):
        if statement.relative and entry.package:
            name = "." * len(statement.relative) + (code_of(statement.module) if statement.module else "")
            module = cst.parse_expression(importlib.util.resolve_name(name, entry.package))
            changes[statement] = lambda node, module=module: node.with_changes(relative=[], module=module)  # type: ignore[misc]
    if path.parent != cwd or "/" in new_path:
        literal = json.dumps(str(path.relative_to(cwd) if path.is_relative_to(cwd) else path), ensure_ascii=False)
        names = (name for name in tree.reads() if name.value == "__file__")
        changes |= {name: replace_with(literal) for name in names if not tree.is_inside(name, cst.FormattedString)}
    for line in tree.find(cst.SimpleStatementLine):
        if code_of(line.body[0]).startswith("sys.path.insert("):  # It would put the original files first.
            changes[line] = remove
    return tree.edited(changes)


def _links(folder: Path, cwd: Path, sources: set[Path], out: Path) -> dict[str, str]:
    """Return links that make a folder look as it does to the user's job, without the source files."""
    links: dict[str, str] = {}
    for path in sorted(folder.iterdir()):
        if any(path in source.parents for source in sources):
            links |= _links(path, cwd, sources, out)
        elif path not in sources and path != out and path.name != "__pycache__":
            links[str(path.relative_to(cwd))] = str(path)
    return links


def _split_variables(start: Start, options: ReduceOptions, text: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables that the case may have to set, and the others."""
    words = set(re.findall(r"\w+", text))
    own = {
        name: value
        for name, value in start.variables.items()
        if (name in words or READ_AT_IMPORT.match(name) or value != options.variables.get(name))
        and not (_SET_BY_LAUNCHER.match(name) or _OF_THIS_MACHINE.match(name) or name in ADDED_VARIABLES)
    }
    inherited = {name: value for name, value in start.variables.items() if name not in own}
    entries = [
        entry for entry in inherited.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", str(PROBE_FOLDER))
    ]
    inherited["PYTHONPATH"] = os.pathsep.join(os.path.join(start.cwd, entry) for entry in entries)
    return own, inherited


def _with_launcher(program: Program, script: SourceRun, start: Start, cells: list[str]) -> Program:
    """Return the program with the launcher that starts it as the user's command did."""
    if not script.path:
        return replace(program, launcher="notebook")
    if cells:
        stem = re.escape(Path(script.path).stem)
        cells = [re.sub(rf"(?m)^(\s*%run\s+(?:-\w\s+)*)\S*{stem}\b.*", r"\1{script}", cell).strip() for cell in cells]
        return replace(program, launcher="notebook", cells=cells, args=start.args)
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= start.variables.keys():
        return replace(program, args=start.args, rendezvous_env="MASTER_PORT" in start.variables)
    args = [word for word in start.args if not _LOCAL_RANK_ARGUMENT.match(word)]
    return replace(program, launcher="torchrun", args=args, rendezvous_env=True)


def _with_local_rank_argument(program: Program, start: Start) -> Program:
    """Make the script add the argument that torch.distributed.launch and DeepSpeed pass, and torchrun does not."""
    flag = next(filter(None, map(_LOCAL_RANK_ARGUMENT.match, start.args)), None)
    if not flag or program.launcher != "torchrun":
        return program
    code = f'import os\nimport sys\n\nsys.argv.insert(1, "{flag[0]}=" + os.environ["LOCAL_RANK"])\n'
    head, rest = re.split(r"(?s)\A((?:.*\bfrom __future__ import [^\n]*\n)?)", program.files[SCRIPT], maxsplit=1)[1:]
    return program.with_files({SCRIPT: head + code + rest})


def _count_ranks(run: FirstRun, start: Start, text: str) -> int:
    sizes = [process.world_size or 0 for process in run.recording.processes]
    launched = start.variables.get("WORLD_SIZE", "")
    ranks = max(sizes, default=0) or (int(launched) if launched.isdecimal() else 1 + ("spawn" in text))
    if ranks > _MAX_RANKS:
        raise UsageError(f"the job has {ranks} ranks, and a case can have at most {_MAX_RANKS}; start it with fewer")
    return ranks


def _require_parsable(files: dict[str, str], names: dict[str, str]) -> None:
    if (count := sum(text.count("\n") for text in files.values())) > MAX_LINES:
        raise UsageError(
            f"the job runs {count:,} lines of your own source, which is over the limit of {MAX_LINES:,}; if a library "
            "is installed with pip install -e, install it without -e"
        )
    for path, text in files.items():
        try:
            parse(text)
        except cst.ParserSyntaxError as error:
            raise UsageError(f"cannot parse line {error.raw_line} of {names.get(path, 'the notebook')}") from None


def read_project(run: FirstRun, options: ReduceOptions) -> Project:
    """Read the files that the command ran, and mark the places of its failure in them."""
    if run.symptom.name in ("SyntaxError", "IndentationError", "TabError"):
        raise UsageError(f"your source does not compile, so there is nothing to reduce: {run.symptom.message}")
    script, start = _find_start(run)
    cwd, base = Path(start.cwd), (options.cwd or Path.cwd()).resolve()
    cells = [entry.cell for entry in run.sources if entry.cell and entry.pid == script.pid]
    modules = [entry for entry in run.sources if entry.path and entry.path.endswith(".py") and not entry.start]
    entries = {
        _new_path(entry, cwd): entry
        for entry in modules
        if os.path.isfile(str(entry.path)) and not (entry.path == script.path and entry.module.endswith("main__"))
    }
    entries |= {SCRIPT: script} if script.path else {}
    files = {path: _read_source(str(entry.path)) for path, entry in entries.items()}
    if not script.path:
        python_cells = (re.sub(r"(?m)^([ \t]*)[%!](?![ =]).*", r"\1pass", cell).strip("\n") for cell in cells)
        files[SCRIPT] = f"\n{marks.CELL_START}\n".join(python_cells) + "\n"
    _require_parsable(files, {path: str(entry.path) for path, entry in entries.items()})

    text = "\n".join([*files.values(), *cells])
    env, inherited = _split_variables(start, options, text)
    originals = {Path(str(entry.path)) for entry in entries.values()}
    links = _links(cwd, cwd, originals, options.out.resolve())
    program = Program(files, "python", _count_ranks(run, start, text), env=env, links=links)
    program = _with_launcher(program, script, start, cells)
    new_paths = {os.path.realpath(str(entry.path)): path for path, entry in entries.items()}

    def moved(file: str) -> str:
        return new_paths.get(os.path.realpath(base / file)) or new_paths.get(os.path.realpath(cwd / file), file)

    for _, (file, line) in run.symptom.places:
        program = marks.with_mark(program, moved(file), line)
    names = [*program.module_paths, Path(SCRIPT).stem]
    target = Target.of(run.symptom, lambda file, line: marks.mark_at(program, moved(file), line), names)
    adapted = {path: _adapted_to_new_path(program.files[path], entry, path, cwd) for path, entry in entries.items()}
    cleaned = {path: without_comments(text) for path, text in (program.files | adapted).items()}
    return Project(
        _with_local_rank_argument(program.with_files(cleaned), start),
        target,
        start.python,
        cwd,
        inherited,
        Masker(options.command, options.variables),
        sorted(map(str, originals)),
        program.line_count,
        len(files),
    )
