"""Ways in which a log is changed before a user pastes it. Each function takes the text and a random generator."""

import gzip
import json
import re
import textwrap

NOISE = ["epoch 3 step 1200 loss 0.4312 lr 0.0003", "Wrote a sample to runs/3.png", "NCCL INFO Channel 00/02 : 0 1"]
PREFIXES = [
    "[rank3]: ",
    "[default0]:",
    "[E1128 21:12:49 ProcessGroupNCCL.cpp:20] ",
    "10: ",
    "worker-1: ",
    "10.0.0.7: ",
    "[1,2]<stdout>:",
    "(Worker pid=7) ",
    "\x1b[36m(RayTrainWorker pid=812, ip=10.0.0.7)\x1b[0m ",
    "2025-03-01T10:22:03.1234567Z ",
    "[2025-03-01 10:22:03,512] ",
    "E   ",
    "> ",
]
FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n    (.*)$', re.MULTILINE)
HEADER = "Traceback (most recent call last):"


def prefixed(text, random):
    prefix = "".join(random.sample(PREFIXES, random.randint(1, 3)))
    return "\n".join(prefix + line for line in text.splitlines())


def hard_wrapped(text, random):
    width = random.randint(60, 130)
    return "\n".join(line[start : start + width] for line in text.splitlines() for start in range(0, len(line), width))


def without_newlines(text, random):
    return random.choice([" ", ""]).join(text.splitlines())


def reversed_lines(text, random):
    return "\n".join(reversed(text.splitlines()))


def interleaved(text, random):
    """Mix the same lines from two ranks. A rank's newline may be printed after the other rank's text."""
    waiting = [[f"[rank{rank}]: {line}" for line in text.splitlines()] for rank in range(2)]
    written = []
    while any(waiting):
        written.append(random.choice([lines for lines in waiting if lines]).pop(0) + random.choice(["\n", "\n", ""]))
    return "".join(written)


def doubled_in_mid_line(text, random):
    """Interleave two ranks within a line. Python writes an exception's class, colon and message separately."""
    return re.sub(r"(?m)^([\w.]+Error): (.*)$", r"\1\1: : \2\2\n", text)


def without_first_letter(text, random):
    return text[1:]


def coloured(text, random):
    return re.sub(r"\w+", lambda word: f"\x1b[1;31m{word[0]}\x1b[0m" if random.random() < 0.3 else word[0], text)


def after_progress_bar(text, random):
    return "".join(f"\r {n}%|\u2588\u2588   | {n}/100 [00:0{n}<00:09, 9.8it/s]" for n in range(3)) + text


def among_noise(text, random):
    return "\n".join([*random.choices(NOISE, k=random.randint(1, 40)), text, *random.choices(NOISE, k=3)])


def windows_paths(text, random):
    return re.sub(r'File "(/.*)"', lambda frame: 'File "C:{}"'.format(frame[1].replace("/", "\\")), text)


def crlf(text, random):
    return text.replace("\n", "\r\n")


def markdown(text, random):
    bold = re.sub(r"(\w+Error):", r"**\1**:", text).replace("<locals>", "locals").replace("__main__", "**main**")
    return f"I get this:\n```python\n{bold}\n```\nAny idea?"


def typographic(text, random):
    curled = re.sub(r'"([^"\n]*)"', "\u201c\\1\u201d", text).replace("'", "\u2019")
    return curled.replace("--local", "\u2013local")


def escaped_quotes(text, random):
    return text.replace('"', '\\"').replace("'", "\\'")


def json_string(text, random):
    return json.dumps({"level": "error", "message": text})


def ipython_style(text, random):
    text = FRAME.sub(r"File \1:\2, in \3()\n--> \2     \4\n", text)
    return text.replace(HEADER, "-" * 75 + "\nRuntimeError          Traceback (most recent call last)")


def colab_style(text, random):
    return FRAME.sub(r"\1 in \3()\n      1 \n--> \2     \4\n", text)


def rich_box(text, random):
    def boxed(frame):
        lines = [f"{frame[1]}:{frame[2]} in {frame[3]}", "", f"\u2771 {frame[2]} \u2502   {frame[4]}"]
        return "\n".join(f"\u2502 {part:96} \u2502" for line in lines for part in textwrap.wrap(line, 96) or [""])

    return FRAME.sub(boxed, text).replace(
        HEADER, "\u256d\u2500\u2500 Traceback (most recent call last) \u2500\u2500\u256e"
    )


def unchanged(text, random):
    return text


# A log goes through at most one mangling of each stage, in this order.
STYLES = [ipython_style, colab_style, rich_box, windows_paths, doubled_in_mid_line, without_first_letter]
SURROUNDINGS = [after_progress_bar, among_noise]
CHARACTERS = [coloured, markdown, typographic, escaped_quotes]
LAYOUTS = [
    prefixed,
    hard_wrapped,
    without_newlines,
    reversed_lines,
    interleaved,
    crlf,
    json_string,
]
STAGES = [STYLES, SURROUNDINGS, CHARACTERS, LAYOUTS]


def notebook(text):
    cell = {
        "cell_type": "code",
        "source": ["# yesterday's RuntimeError: context has already been set\n", "main()"],
        "outputs": [{"output_type": "error", "ename": "Error", "evalue": "", "traceback": text.splitlines()}],
    }
    return json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4}, indent=1).encode()


ENCODINGS = {
    "utf-8": str.encode,
    "utf-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a BOM": lambda text: text.encode("utf-16-le"),
    "cp1252": lambda text: f"d\xe9marrage\n{text}".encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip without its end": lambda text: gzip.compress(text.encode())[:-8],
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "notebook": notebook,
}
