"""What the docs name exists."""

import re

import pytest
import run_on_gpus
from harness import COMPILE, INFER, ROOT, TRAIN

README = (ROOT / "README.md").read_text()
DOCS = [ROOT / "README.md", ROOT / "tests/README.md", ROOT / "tests/benchmarks/README.md"]
TORCHRUN = {"--nproc_per_node", "--nnodes", "--node_rank", "--master_addr", "--standalone", "--master_port"}
SBATCH = {"--nodes", "--gres", "--partition", "--ntasks", "--ntasks-per-node", "--cpus-per-task", "--pty"}
SBATCH |= {"--gpus", "--gpus-per-node", "--gpus-per-task", "--tasks-per-node", "--mem", "--time"}
SECTIONS = {"Training": [TRAIN], "Inference": [INFER], "Compiling once": [COMPILE, TRAIN]}


@pytest.mark.parametrize("section", README.split("\n## "), ids=lambda text: text.splitlines()[0])
def test_the_flags_that_a_section_names_exist_in_its_script(section):
    scripts = SECTIONS.get(section.splitlines()[0], [TRAIN, INFER, COMPILE])
    ours = {flag for script in scripts for flag in re.findall(r'add\(\s*"(--[\w-]+)"', script.read_text())}
    assert set(re.findall(r"--[a-z][\w-]*", section)) <= ours | TORCHRUN | SBATCH | {"--help", "--shm-size"}


@pytest.mark.parametrize("doc", DOCS, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_tests_and_files_that_a_doc_names_exist(doc):
    tests = {name for path in ROOT.glob("tests/test_*.py") for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert set(re.findall(r"`(test_\w+)`", doc.read_text())) <= tests
    assert all((doc.parent / link).exists() for link in re.findall(r"\]\(([^#)]+)", doc.read_text()))


def test_the_gpu_command_runs_every_file_and_reports_a_failure(fake_gpus, monkeypatch, capsys):
    commands, real = [], run_on_gpus.run

    def run(*args):
        commands.append(args)
        return real("-c", f"print('== 3 passed =='); exit({len(commands) - 1})")

    fake_gpus(2)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "Pretend")
    monkeypatch.setattr(run_on_gpus, "run", run)
    with pytest.raises(SystemExit, match="True"):
        run_on_gpus.main()
    assert sorted(commands[0][6:]) == sorted(ROOT.glob("tests/test_*.py")) and commands[1][0].exists()
    tests, benchmarks = capsys.readouterr().out.splitlines()[-2:]
    assert re.fullmatch(r"\| GPU tests on 2 x Pretend, torch .* \| Run: 3 passed \|", tests) and "Failed" in benchmarks
