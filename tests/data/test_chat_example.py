import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import pipeline

from skerry import Client, JobSpec
from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer
from tests.data.test_shapes import INSTRUCT

EXAMPLE = Path(__file__).parents[2] / "examples/chat/tune.py"
LORA = EXAMPLE.with_name("lora.yaml")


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


def test_the_readme_shows_the_lora_example_as_it_is():
    assert LORA.read_text() in (EXAMPLE.parents[2] / "README.md").read_text()


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_so_does_one_tuned_with_lora(service, tmp_path):
    with Client(service.url, service.token) as client:
        folder = client.submit(JobSpec.from_file(LORA)).wait().download(tmp_path / "model")
    chat = [{"role": "user", "content": "Who painted the Mona Lisa?"}]
    (reply,) = pipeline("text-generation", str(folder))(chat, max_new_tokens=30, do_sample=False)
    assert re.fullmatch(r"Ahoy, .*\. Fair winds!", reply["generated_text"][-1]["content"])
    assert (folder / "adapter/adapter_config.json").exists()
