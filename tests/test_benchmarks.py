"""The benchmarks take too long to run here, but must keep up with the code that they measure."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import distill
from benchmarks import agreement
from benchmarks.watch import watched
from distill.data.prompts import read_prompts

SCRIPTS = sorted(path.stem for path in Path(agreement.__file__).parent.glob("*.py"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_has_the_names_that_it_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_agreement_from_batched_answers_is_evals(gguf_of, few_prompts):
    target, other = gguf_of(), gguf_of(quant="Q4_0")
    table = agreement.scores(target, [target, other], read_prompts(few_prompts))
    report = distill.evaluate(target, [other], prompts=few_prompts, max_tokens=agreement.MAX_TOKENS)
    assert np.array_equal(table[:, 0], table[:, -1])
    found = agreement.share(table[:, 1], table)["share"]
    assert found == pytest.approx(report["drafts"][0]["agreement"], abs=0.002) and found < 1


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_watched_command_is_not_charged_its_parents_memory(tmp_path):
    script = "import time; held = b'x' * (50 << 20); time.sleep(1)"
    usage = watched([sys.executable, "-c", script], tmp_path)
    assert 50 << 20 < usage.unmapped <= usage.memory < 100 << 20
