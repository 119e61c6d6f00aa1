"""The rewriting that `reduce` does without a trial: it must keep what the code means."""

import ast
import json

import pytest
from builders import ROOT

from ddprepro.reduce import marks
from ddprepro.reduce.case_folder import CaseDraft
from ddprepro.reduce.layout import tidy, without_comments
from ddprepro.reduce.passes.merge import merged
from ddprepro.reduce.privacy import Scrubber
from ddprepro.reduce.program import SCRIPT, Program

pytestmark = pytest.mark.quick
PROJECTS = ROOT / "tests" / "projects"


def program(files):
    return Program(files, "python", 1)


@pytest.mark.parametrize("name", json.loads((PROJECTS / "commands.json").read_text()))
def test_removing_comments_and_tidying_keep_the_syntax_tree(name):
    text = (PROJECTS / name / "train.py").read_text()
    meaning = ast.dump(ast.parse(text))
    assert ast.dump(ast.parse(tidy(without_comments(text)))) == meaning


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("f(\n    a,\n    b,\n)\n", "f(a, b)\n"),
        ("x = (\n    a,\n)\n", "x = (a,)\n"),
        ('x = f("""a\n  b""")\n', 'x = f("""a\n  b""")\n'),
        ("\n\nx = 1\ndef f():\n\n    pass\n    return 1\n", "x = 1\n\n\ndef f():\n    return 1\n"),
    ],
)
def test_tidy(text, expected):
    assert tidy(text) == expected


def test_a_mark_is_found_from_any_line_of_its_statement_after_the_file_has_changed():
    marked = marks.with_mark(program({SCRIPT: "x = 1\nf(\n  x,  # why\n)\ng()\n"}), SCRIPT, 2)
    moved = program({SCRIPT: "import os\n" + without_comments(marked.files[SCRIPT])})
    assert [marks.mark_at(moved, SCRIPT, line) for line in range(2, 7)] == [0, 1, 1, 1, 0]
    assert marks.mark_at(moved, "torch/library.py", 1) is None


def test_merged_modules_keep_their_own_variables_of_the_same_name():
    files = {
        SCRIPT: "import a.sizes\nfrom a import double as twice\nSIZE = 1\nresult = (SIZE, a.sizes.SIZE, twice())\n",
        "a/__init__.py": "from a.functions import double\n",
        "a/sizes.py": "SIZE = 10\nif __name__ == '__main__':\n    raise SystemExit\n",
        "a/functions.py": "import math\nfrom a import sizes\ndef double():\n    return math.floor(2 * sizes.SIZE)\n",
    }
    (text,) = merged(program(files)).files.values()
    variables = {"__name__": "__main__"}
    exec(text, variables)
    assert variables["result"] == (1, 10, 20)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('password = "opensesame"; login("opensesame")', 'password = "***"; login("***")'),
        ('add_argument("--api-key", default="opensesame")', 'add_argument("--api-key", default="***")'),
        ('getenv("HF_TOKEN", "opensesame1")', 'getenv("HF_TOKEN", "***")'),
        ('secret: str = "opensesame"', 'secret: str = "***"'),
        ('open("/data/me/project/a"), f"/data/me/{x}"', 'open("./a"), f"home/{x}"'),
        (r'"/home/other/a", r"C:\Users\other\a"', r'"home/a", "home\\a"'),
        (r'"a:\n/nfs/home/other -I/home/other/b /data/me."', r'"a:\nhome -Ihome/b home."'),
        (r'"run \"--password=abc123def\" x"', r'"run \"--password=***\" x"'),
        ('class Net(Base, name="net"): pass', None),
        ('pad_token = "[PADDING]"; key = "weights"', None),
        ('add_argument("--password", help="Your own")', None),
    ],
)
def test_scrubbing(line, expected, tmp_path):
    scrubber = Scrubber([], {"HOME": "/data/me"}, type(tmp_path)("/data/me/project"))
    assert scrubber.program(program({SCRIPT: line})).files[SCRIPT] == (expected or line)


def test_a_configuration_file_is_scrubbed_although_its_values_have_no_quotes(tmp_path):
    text = "password = correcthorse\npass: Hunter2pw\ntoken = abcdefghijkl\ntokenizer = byte_level\n"
    expected = "password = masked\npass: masked\ntoken = masked\ntokenizer = byte_level\n"
    assert Scrubber([], {}, tmp_path).configuration(text) == expected


def test_a_secret_that_only_a_configuration_file_shows_is_masked_in_the_script_too(tmp_path):
    (tmp_path / "app.ini").write_text("password = correcthorse\n")
    job = Program({SCRIPT: 'connect("correcthorse")\n'}, "python", 1, links={"app.ini": str(tmp_path / "app.ini")})
    draft = CaseDraft.of(job, None, None, Scrubber([], {}, tmp_path), joins=False)
    assert draft.program.files[SCRIPT] == 'connect("***")\n'
