"""Reading the manual's code, and running it as a reader would."""

import re
import shlex
from pathlib import Path

from support import ROOT, command

PAGES = {page.name: page for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
LOCAL_COMMANDS = {"train", "demo", "inspect", "predict", "evaluate", "compare"}


def blocks(page, section=None):
    """The language and the text of each code block. What a command prints has no language."""
    text = PAGES[page].read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].partition("\n## ")[0]
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(text):
    """The arguments of each tapetrain command."""
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [words[1:] for words in lines if words[:1] == ["tapetrain"]]


def run(code_blocks, scope):
    """Write the files, and run the Python and the local commands. Return how many of those ran."""
    ran = 0
    for language, text in code_blocks:
        if file := re.match(r"# (\w+\.py)\n", text):
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(text, scope)
            ran += 1
        elif language == "sh":
            for words in commands(text):
                if words[0] in LOCAL_COMMANDS:
                    assert command(*words) == 0, words
                    ran += 1
    return ran
