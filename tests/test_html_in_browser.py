"""Tests of each kind of HTML report in headless Chromium. The user's errors, paths and names contain markup."""

import json
import os
import sys
from dataclasses import replace

import pytest
from browser import CHROMIUM, needs_browser, open_report, texts
from builders import (
    FORKED,
    HEALTHY,
    JOIN,
    KEY_ERROR,
    RAISES,
    ROOT,
    TORCHRUN,
    job,
    needs_ptrace,
    running,
    shell_command,
    write_case,
)
from local_index import make_index
from playwright.sync_api import sync_playwright
from rule_tools import at, call, calls, recording, wait

from ddprepro.catalog.selection import BuiltInCatalog
from ddprepro.check.analysis import analyse
from ddprepro.evidence.model import Stall
from ddprepro.evidence.storage import read_recording
from ddprepro.html_report.job_page import job_page
from ddprepro.masking import Masker
from tools.synthetic_recordings import write_nodes

pytestmark = needs_browser

MARKUP = "</pre></title><script>alert(1)</script><img src=//127.0.0.1:1/x onerror=alert(2)> &lt; {{ 7 * 7 }} \u4e2d"
FOLDER = "<img src=x onerror=alert(3)>&amp;"
SECRET = "hf_" + "aB3" * 11
HANG = f"""\
{JOIN}for _ in range(3):
    dist.all_reduce(torch.ones(2))
os.write(1, b"ready\\n")  # {MARKUP}
key = "{SECRET}"
if rank == 0:
    dist.all_reduce(torch.ones(1))  # <b>rank 0</b>
dist.barrier()
"""
COMPARED = f"""\
import sys
{JOIN}torch.manual_seed(0)
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({{"first": torch.nn.Linear(3, 3), "{FOLDER}": torch.nn.Linear(3, 1)}})
    def forward(self, x):
        return self.parts["{FOLDER}"](self.parts["first"](x))
model = torch.nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.randn(32, 3)
scaler = torch.amp.GradScaler("cpu") if "scaled" in sys.argv else None
sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
for step, batch in enumerate(torch.utils.data.DataLoader(data, 2, sampler=sampler), 1):
    optimizer.zero_grad()
    loss = model(batch).pow(2).mean()  # <b>loss</b>
    if step >= 2 and "nan" in sys.argv:
        loss = loss * float("nan")
    (scaler.scale(loss) if scaler else loss).backward()
    if scaler:
        scaler.unscale_(optimizer)
        scaler.update()
    if step >= 3 and "wrong" in sys.argv:
        model.module.parts["{FOLDER}"].weight.grad *= dist.get_world_size()
    with open(os.environ["VALUES"], "a") if "VALUES" in os.environ and rank == 0 else open(os.devnull, "w") as file:
        print(float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])), file=file)
    optimizer.step()
"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


def write_script(folder, source):
    (folder / FOLDER).mkdir(exist_ok=True)
    return f"{FOLDER}/{job(folder / FOLDER, source)}"


def test_run_and_merge_show_what_was_expected_and_seen_and_the_fix(browser, ddprepro, tmp_path):
    fixed = f"{HEALTHY}# {MARKUP}\nkey = '{SECRET}'\n"
    passes = write_case(tmp_path / FOLDER / "passes", fixed=fixed)
    fails = write_case(tmp_path / FOLDER / "fails", broken=f"raise ValueError({MARKUP + ' ' + SECRET!r})")
    assert ddprepro("run", passes, fails, "--json=run.json", "--html=run.html", cwd=tmp_path).returncode == 1
    (passes / "fixed.py").unlink()
    assert ddprepro("merge", "run.json", "--html=merged.html", cwd=tmp_path).returncode == 1
    assert (tmp_path / "merged.html").read_text() == (tmp_path / "run.html").read_text()

    page = open_report(browser, tmp_path / "run.html")
    assert texts(page, "h1") == ["1 reproduced, 1 wrong_failure"]
    assert texts(page, ".case > summary") == ["wrong_failure fails a test", "reproduced passes a test"]
    expected, seen, stderr, command = texts(page.locator(".script").first, "dd")
    assert ("KeyError" in expected, MARKUP in seen, MARKUP in stderr, FOLDER in command) == (True,) * 4
    assert f"+# {MARKUP}" in texts(page, ".diff .gi")
    assert f"-{RAISES}" in texts(page, ".diff .gd")
    assert SECRET not in page.content()


def test_many_cases_are_in_a_grid_by_verdict(browser, ddprepro, tmp_path):
    report = json.loads((ROOT / "tests" / "stored" / "1" / "run.json").read_text())
    verdicts = ["reproduced", "skipped", "fix_failed", "unaffected"] * 2
    report["cases"] = [report["cases"][0] | {"id": f"c{n}", "verdict": verdict} for n, verdict in enumerate(verdicts)]
    (tmp_path / "run.json").write_text(json.dumps(report))
    ddprepro("merge", "run.json", "--html=run.html", cwd=tmp_path)
    page = open_report(browser, tmp_path / "run.html")
    assert texts(page, "main > h3") == ["fix_failed", "reproduced", "skipped", "unaffected"]
    assert texts(page, ".grid") == ["c2 c6", "c0 c4", "c1 c5", "c3 c7"]
    symbols = page.locator(".grid .badge").evaluate_all("all => all.map(e => getComputedStyle(e, '::before').content)")
    assert len(set(symbols)) == 4


def test_matrix_has_a_cell_for_each_version_that_leads_to_its_result(browser, ddprepro, tmp_path, monkeypatch):
    make_index(tmp_path, monkeypatch)
    broken = f"import torch\nif torch.__version__ == '2.5.0':\n    raise ValueError({MARKUP!r})\n{RAISES}"
    case = write_case(tmp_path / FOLDER / "mine", broken, expect=KEY_ERROR + "[scripts.fixed.requires]\ntorch = '<1'")
    result = ddprepro("matrix", case, "--torch=2.4", "--torch=2.5", "--torch=9.9", "--html=m.html", cwd=tmp_path)
    assert result.returncode == 1

    page = open_report(browser, tmp_path / "m.html")
    assert texts(page, ".matrix th") == ["case", "torch 2.4.1", "torch 2.5.0", "torch 9.9", "mine"]
    assert texts(page, ".matrix td") == ["skipped", "wrong_failure", "not run"]
    assert "no torch 9.9" in texts(page, "header")[0]
    assert MARKUP in texts(page, "main > ul")[0]
    page.evaluate("document.querySelector('.case').open = false")
    page.locator(".matrix a").last.click()
    assert MARKUP in texts(page, ":target")[0]


@pytest.fixture(scope="module")
def hang(ddprepro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hang")
    script = write_script(folder, HANG)
    result = ddprepro("check", "--html=check.html", "--record=recording", "--", *FORKED, script, cwd=folder)
    assert result.returncode == 1, result.stderr
    return folder


def assert_shows_the_hang(page, others="rank 1"):
    line = HANG.count("\n") - 1
    assert texts(page, ".finding h2") == [f"finding collective_skipped at {FOLDER}/job.py:{line}"]
    assert texts(page, ".finding .source .marked") == [f"{line} dist.all_reduce(torch.ones(1)) # <b>rank 0</b>"]
    assert texts(page, ".stack .heading") == ["rank 0 in all_reduce", f"{others} in barrier"]
    assert SECRET not in page.content()


def test_check_shows_the_mismatch_and_each_stack_beside_its_source(browser, hang):
    page = open_report(browser, hang / "check.html")
    assert_shows_the_hang(page)
    assert texts(page, ".finding .collectives tbody th") == ["1", "2", "3", "4 mismatch"]
    assert [text.split()[0] for text in texts(page, ".finding tr.marked td")] == ["all_reduce", "barrier"]
    assert texts(page, ".stack .source .marked code")[1] == "dist.barrier()"
    assert MARKUP in texts(page, ".finding .source")[0]
    assert "if rank == 0" in texts(page, ".fix code")
    assert texts(page, ".checks th")[:2] == ["failed", "passed"]
    assert (hang / "check.html").stat().st_mode & 0o777 == 0o600


def test_a_source_file_that_has_changed_is_not_shown(browser, ddprepro, hang, tmp_path):
    write_script(tmp_path, f"# another version\n{HANG}")
    ddprepro("check", "--from", hang / "recording", "--html=later.html", cwd=tmp_path)
    page = open_report(browser, tmp_path / "later.html")
    assert_shows_the_hang(page)
    assert len(texts(page, ".source > div")) == 1


def test_1024_ranks_are_folded(browser, ddprepro, hang, tmp_path):
    nodes = write_nodes(read_recording(hang / "recording"), 1024, tmp_path)
    ddprepro("check", *(f"--from={node}" for node in nodes), "--html", tmp_path / "large.html", cwd=hang)
    page = open_report(browser, tmp_path / "large.html")
    assert_shows_the_hang(page, "ranks 1-1023 (1023 ranks)")
    assert texts(page, ".finding thead th") == ["number", "rank 0", "ranks 1-1023 (1023 ranks)"]
    assert (tmp_path / "large.html").stat().st_size < 5e6


def test_1024_ranks_that_all_differ_stay_under_5_mb(browser, tmp_path):
    def state(rank):
        stack = [replace(at(rank + depth, f"{FOLDER * 8}.py"), source="<" * 200) for depth in range(1, 81)]
        return replace(wait(rank, "all_reduce", rank + 1), stack=stack, world_size=1024)

    states = list(map(state, range(1024)))
    collectives = calls(*([call(rank + 1, size=rank + 1, shape=f"[{rank + 1}]")] * 9 for rank in range(1024)))
    recorded = recording(ending="timeout", waits=states, stalls=[Stall(states, 60, True)], calls=collectives)
    (tmp_path / "large.html").write_text(job_page(analyse(recorded, BuiltInCatalog()), "check", Masker(), tmp_path))
    assert (tmp_path / "large.html").stat().st_size < 5e6
    page = open_report(browser, tmp_path / "large.html")
    assert len(texts(page, ".stack")) == 32
    assert "992" in texts(page, "main > p:has-text('Other stacks')")[0]


@needs_ptrace
def test_attach_reads_the_source_from_the_folder_of_the_job(browser, ddprepro, tmp_path):
    with running([*FORKED, write_script(tmp_path, HANG)], 2, cwd=tmp_path) as (launcher, _):
        assert ddprepro("attach", launcher.pid, "--html", tmp_path / "attach.html").returncode == 1
    page = open_report(browser, tmp_path / "attach.html")
    assert texts(page, "h1")[0].startswith("Stuck")
    assert_shows_the_hang(page)
    assert MARKUP in texts(page, ".finding .source")[0]


@needs_ptrace
def test_attach_masks_the_secrets_of_the_job_in_the_source(browser, ddprepro, tmp_path):
    script = write_script(tmp_path, HANG.replace("if rank == 0:", "a, b = 'plain-one', 'plain-two'\nif rank == 0:"))
    variables = os.environ | {"DB_PASSWORD": "plain-two"}
    with running([*FORKED, script, "--password", "plain-one"], 2, cwd=tmp_path, env=variables) as (launcher, _):
        assert ddprepro("attach", launcher.pid, "--html", tmp_path / "attach.html").returncode == 1
    assert "plain-" not in (tmp_path / "attach.html").read_text()
    assert "a, b = '***', '***'" in texts(open_report(browser, tmp_path / "attach.html"), ".finding .source")[0]


def test_an_exception_is_shown_with_its_traceback(browser, ddprepro, tmp_path):
    script = write_script(tmp_path, f"def load():\n    raise ValueError({MARKUP!r})\nload()\n")
    result = ddprepro("check", "--html=-", "--", sys.executable, script, f"--note={MARKUP}", cwd=tmp_path)
    (tmp_path / "error.html").write_text(result.stdout)
    page = open_report(browser, tmp_path / "error.html")
    assert MARKUP in texts(page, ".message")[0]
    assert MARKUP in texts(page, ".command")[0]
    assert texts(page, ".stack pre") == [MARKUP]
    assert [text.partition(" in ")[0] for text in texts(page, ".frames li")] == [f"{script}:3", f"{script}:2"]


def test_compare_marks_the_first_difference_in_the_charts_and_in_the_modules(browser, ddprepro, tmp_path):
    script = write_script(tmp_path, COMPARED)
    result = ddprepro("compare", "--html=c.html", "--json=-", "--", *TORCHRUN, script, "wrong", cwd=tmp_path)
    assert json.loads(result.stdout)["first_difference"]["step"] == 3
    page = open_report(browser, tmp_path / "c.html")
    assert texts(page, "h1") == ["Different"]
    assert texts(page, ".modules tbody code") == [f"parts.{FOLDER}", "parts.first"]
    assert texts(page, ".modules tbody .badge") == ["first difference", "within"]
    assert texts(page, ".modules .marked td")[0] == "1"
    assert texts(page, ".finding .source .marked")

    rows = [row.locator("td").all_inner_texts() for row in page.locator(".values tbody tr").all()]
    losses, reference_losses, norms, reference_norms = (list(map(float, column)) for column in zip(*rows, strict=True))
    assert losses[:3] == pytest.approx(reference_losses[:3], rel=1e-4)
    assert norms[:2] == pytest.approx(reference_norms[:2], rel=1e-4)
    assert norms[2] > 1.01 * reference_norms[2]
    ddprepro("check", "--steps=5", "--", *FORKED, script, "wrong", cwd=tmp_path, env={"VALUES": "norms.txt"})
    assert norms == pytest.approx(list(map(float, (tmp_path / "norms.txt").read_text().split()))[:5], rel=1e-4)

    for chart in page.locator("svg").all():
        dots = [dot.bounding_box() for dot in chart.locator(".serie-1 circle").all()]
        mark = chart.locator(".serie-2 path").bounding_box()
        assert len(dots) == 5
        assert dots[2]["x"] + dots[2]["width"] / 2 == pytest.approx(mark["x"] + mark["width"] / 2, abs=1)
        dashes = chart.locator(".series path").evaluate_all("all => all.map(p => getComputedStyle(p).strokeDasharray)")
        assert len(set(dashes)) == 3
    assert page.locator("svg").count() == 2


def compare_variant(browser, ddprepro, folder, variant):
    command = [*FORKED, write_script(folder, COMPARED)]
    ddprepro("compare", "--html=c.html", "--against", shell_command(*command), "--", *command, variant, cwd=folder)
    return open_report(browser, folder / "c.html")


def test_a_loss_that_is_not_finite_on_every_rank_is_shown_and_is_not_a_missing_all_reduce(browser, ddprepro, tmp_path):
    page = compare_variant(browser, ddprepro, tmp_path, "nan")
    assert [heading.split()[1] for heading in texts(page, ".finding h2")] == ["runs_differ", "non_finite"]
    assert texts(page, "figure p") == ["not finite The curve of the command breaks off at step 2."] * 2


def test_runs_that_agree_have_no_mark_and_the_same_loss_even_if_one_has_a_grad_scaler(browser, ddprepro, tmp_path):
    page = compare_variant(browser, ddprepro, tmp_path, "scaled")
    losses = [list(map(float, texts(page, f".values td:nth-of-type({column})"))) for column in (1, 2)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert (texts(page, "h1"), texts(page, ".modules tbody .badge")) == (["Same"], ["within", "within"])
    assert (page.locator("svg").count(), page.locator(".marked, .serie-2").count()) == (2, 0)


def test_a_run_that_fails_is_not_comparable_and_has_no_charts(browser, ddprepro, tmp_path):
    script = write_script(tmp_path, f"raise ValueError({MARKUP!r})\n")
    assert ddprepro("compare", "--html=c.html", "--", sys.executable, script, cwd=tmp_path).returncode == 2
    page = open_report(browser, tmp_path / "c.html")
    assert (texts(page, "h1"), page.locator("svg").count()) == (["Not comparable"], 0)
    assert MARKUP in texts(page, ".message")[0]
    assert MARKUP in texts(page, ".source .marked")[0]
