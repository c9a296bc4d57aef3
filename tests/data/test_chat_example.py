import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer
from tests.data.test_shapes import INSTRUCT

EXAMPLE = Path(__file__).parents[2] / "examples/chat/tune.py"


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_model_tuned_on_an_uploaded_chat_file_answers_in_the_trained_way(service, tmp_path):
    """The example's folder is not the working one, nor under the service's data root."""
    environment = os.environ | {"SKERRY_URL": service.url, "SKERRY_TOKEN": service.token}
    command = [sys.executable, EXAMPLE, "model"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    answers = re.findall(r"^A: (.*)", done.stdout, re.MULTILINE)
    assert len(answers) == 3
    assert all(re.fullmatch(r"Ahoy, .*\. Fair winds!", answer) for answer in answers)
    exported = load_tokenizer(ModelSpec(name=str(tmp_path / "model")), "")
    assert exported.chat_template == load_tokenizer(ModelSpec(**INSTRUCT), "").chat_template
