"""Extract code blocks and script commands from the Markdown pages."""

import re
import shlex

from tiny_runs import ROOT, SCRIPTS

PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def get_code_blocks(page, language):
    return [block for block_language, block in FENCE.findall(read_page(page)) if block_language == language]


def find_script_commands(shell_text, scripts=(*SCRIPTS, "bandit2d")):
    """Yield (script name, arguments) for each command that starts one of `scripts`."""
    names = "|".join(name.replace("_", "[_-]") for name in scripts)
    pattern = rf"(?:\b(?:python3?|uv run) ({names})\.py|^(?:\$ )?({names}))((?: [^|&;>\n]*)?)(?=$|[|&;>])"
    for file_name, command_name, arguments in re.findall(pattern, shell_text.replace("\\\n", " "), re.MULTILINE):
        yield (file_name or command_name).replace("-", "_"), shlex.split(arguments, comments=True)
