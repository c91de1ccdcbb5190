"""The examples in the docs and the experiment's script."""

import pathlib
import re
import shlex
import shutil
import subprocess
import sys

import jax
import pytest
import tokenizers

import hybrid_jax
from hybrid_jax.checks import doctor
from hybrid_jax.report import outside_answers, trained_answers
from hybrid_jax.sweep.plan import plan

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "WORKSPACE_NOTES.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_python_examples_run(page, tmp_path):
    checkpoint = shutil.copytree(
        ROOT / "tests/pretrained/fixtures/olmo_hybrid", tmp_path / "olmo-hybrid"
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "Once": 1}, "?"))
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    script = tmp_path / "example.py"
    script.write_text("\n".join(blocks(page, "python")))
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "line",
    {
        line: None
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
        if line.startswith("hybrid-jax")
    },
)
def test_commands_are_valid(line, command, monkeypatch, tmp_path):
    """A sweep is planned in full, but not trained. The doctor runs one check of each function."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "first.csv").write_text("input,target\na b,a\nb a,b\nb b,b\n")
    (tmp_path / "book.txt").write_text("".join(f"It was night {n}.\n" for n in range(300)))
    for module in (outside_answers, trained_answers):
        monkeypatch.setattr(module, "score", lambda *arguments: "")
    one_of_each = {x.function.func: x for x in doctor.checks(jax.devices()[0])}
    monkeypatch.setattr(doctor, "checks", lambda device: one_of_each.values())
    monkeypatch.setattr(hybrid_jax, "run_sweep", lambda config, workdir, **_: not plan(config))
    monkeypatch.setattr(hybrid_jax, "write_report", lambda workdir: None)
    monkeypatch.setattr(hybrid_jax, "inspect_sweep", lambda workdir, **choices: ())
    code, _, error = command(*shlex.split(line, comments=True)[1:])
    assert code == 0, error


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
