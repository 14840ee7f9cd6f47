"""Every Python block in the README and docs/ runs, and every link between them holds."""

import doctest
import inspect
import operator
import re
import subprocess
import sys
from pathlib import Path

import pytest
from processes import LOOPBACK, environment, free_port

import xbackend as xb

pytestmark = [pytest.mark.pytorch, pytest.mark.chainer]

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_DOCTESTS = [page for page in PAGES if doctest.DocTestParser().get_examples(page.read_text())]


def scripts_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [block for block in blocks if not block.startswith(">>>")]


def run(folder, *arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        env=environment(**variables),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", WITH_DOCTESTS, ids=lambda page: page.name)
def test_the_examples_of_a_page(page, tmp_path):
    run(tmp_path, "-m", "doctest", page)


def test_the_examples_in_the_docstrings(tmp_path):
    script = """if True:
        import doctest, importlib, sys, xbackend as xb
        found = [getattr(xb, name) for name in xb.__all__ if name != "dropin"]
        found += [getattr(xb.dropin, name) for name in ("torch_nn", "warpctc_pytorch", "install")]
        found += [xb.dropin.chainer_ctc, xb.dropin.espnet]
        found += [xb.dropin.warprnnt_pytorch, xb.dropin.torchaudio_functional]
        found += [getattr(xb.dropin.chainer_trainer, x) for x in xb.dropin.chainer_trainer.__all__]
        runner = doctest.DocTestRunner()
        for each in found:
            for test in doctest.DocTestFinder().find(each, globs={}):
                runner.run(test)
        print(runner.tries)
        sys.exit(runner.failures)
    """
    assert int(run(tmp_path, "-c", script, **LOOPBACK).split()[-1]) > 150


def test_the_readmes_script_learns_to_the_same_bits(tmp_path, backend):
    (script,) = scripts_of(ROOT / "README.md")
    (tmp_path / "tiny.py").write_text(script)
    command = tmp_path, "tiny.py", f"--backend={backend}"
    printed = run(*command, "--devices=cpu")
    first, last = map(float, re.findall(r"\d+\.\d+", printed))
    assert last < first / 3 and run(*command, "--devices=cpu,cpu") == printed


def test_the_tutorial(tmp_path, backend):
    """Its numbers depend on the first weights, so they are checked by what the text claims."""
    page, number = ROOT / "docs" / "tutorial.md", r"\d+\.\d+(?:e-\d+)?|(?<=checksum )\d+"
    for script in scripts_of(page):
        (tmp_path / script.split()[1]).write_text(script)
    numbers = []
    for command, shown in re.findall(r"^\$ python (.*?)\n(.*?)^```", page.read_text(), re.M | re.S):
        printed = run(tmp_path, *command.split(), XBACKEND=backend, OMP_NUM_THREADS="1")
        assert re.sub(number, "#", printed) == re.sub(number, "#", shown)
        numbers.append([float(each) for each in re.findall(number, printed)])
    one_device, two_devices, noisy, noisy_on_two, _, trained, resumed, decoded = numbers
    assert noisy_on_two == noisy
    assert two_devices == pytest.approx(one_device, abs=0.011)
    assert max(resumed + decoded) < 20 < trained[0] and decoded[1] < decoded[0] / 2
    assert len(list(tmp_path.glob("exp/epoch*"))) == 3


def test_the_loop_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(scripts_of(ROOT / "docs" / "migration.md")[0])
    meeting = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    run(
        tmp_path,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *meeting,
        "train.py",
        **LOOPBACK,
    )
    assert (tmp_path / "model.safetensors").is_file()


def test_no_script_is_left_unrun():
    counts = {page.name: len(scripts_of(page)) for page in PAGES if scripts_of(page)}
    assert counts == {"README.md": 1, "migration.md": 1, "tutorial.md": 10}


def test_the_reference_links_every_public_name_to_its_source():
    folder = ROOT / "docs"
    links = dict(re.findall(r"\[`([\w.]+)`\]\((\S+?\.py)\)", (folder / "api.md").read_text()))
    del links["xbackend.errors"]
    modules = (path.stem for path in (ROOT / "xbackend" / "dropin").glob("[!_.]*"))
    drop_ins = [f"{each}.{name}" for each in modules for name in getattr(xb.dropin, each).__all__]
    assert set(links) == {*xb.__all__, *xb.dropin.__all__, *drop_ins}
    for name, link in links.items():
        found = operator.attrgetter(name)(xb if name in xb.__all__ else xb.dropin)
        assert Path(inspect.getsourcefile(found)).match(link.removeprefix("../")), name


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    assert set(re.findall(r"\(docs/(\w+\.md)\)", table)) == {page.name for page in PAGES[1:]}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), anchor
