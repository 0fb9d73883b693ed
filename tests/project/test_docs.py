"""What the docs name exists."""

import re

import pytest
from harness import COMPILE, INFER, ROOT, TRAIN

README = (ROOT / "README.md").read_text()
DOCS = [ROOT / "README.md", ROOT / "tests/README.md", ROOT / "tests/benchmarks/README.md"]
TORCHRUN = {"--nproc_per_node", "--nnodes", "--node_rank", "--master_addr", "--standalone", "--max-restarts"}
SBATCH = {"--gres", "--ntasks", "--ntasks-per-node", "--cpus-per-task", "--gpus-per-task", "--mem", "--distribution"}
SECTIONS = {"Training": [TRAIN], "Inference": [INFER], "Compiling once": [COMPILE, TRAIN]}


@pytest.mark.parametrize("section", README.split("\n## "), ids=lambda text: text.splitlines()[0])
def test_the_flags_that_a_section_names_exist_in_its_script(section):
    scripts = SECTIONS.get(section.splitlines()[0], [TRAIN, INFER, COMPILE])
    ours = {flag for script in scripts for flag in re.findall(r'add\(\s*"(--[\w-]+)"', script.read_text())}
    assert set(re.findall(r"--[a-z][\w-]*", section)) <= ours | TORCHRUN | SBATCH | {"--help", "--shm-size"}


@pytest.mark.parametrize("doc", DOCS, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_files_that_a_doc_links_exist(doc):
    assert all((doc.parent / link).exists() for link in re.findall(r"\]\((?!https:)([^#)]+)", doc.read_text()))


def test_the_readme_links_every_recipe():
    assert set(re.findall(r"\(tests/recipes/(.*?)\)", README)) == {
        path.name for path in ROOT.glob("tests/recipes/*.py")
    }
