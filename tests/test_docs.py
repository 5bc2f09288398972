"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
EXAMPLES = {name: re.findall(r"^```python\n(.*?)^```", path.read_text(), re.M | re.S) for name, path in PAGES.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page, blocks in EXAMPLES.items() if blocks])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(EXAMPLES[page]))
    exec(compile(script.read_text(), script, "exec"), {"__name__": "example"})
    if re.search(r"^(def test_|class Test)", script.read_text(), re.M):
        subprocess.run([sys.executable, "-m", "pytest", "-q", "--flow", "cpu:float", script], check=True)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]*\.md)", (ROOT / "README.md").read_text()))
    assert linked == set(PAGES) - {"README.md"}


def test_a_trained_model_runs_from_c(tmp_path):
    command = [sys.executable, ROOT / "examples/digits_in_c/train_and_export.py", tmp_path]
    in_c, in_torch = map(float, re.findall(r"([\d.]+)%", subprocess.check_output(command, text=True)))
    assert in_c > 88 and abs(in_c - in_torch) < 1.5
