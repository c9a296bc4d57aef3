"""Teach a chat model to answer like a sailor. It needs a running `skerry serve`.

python examples/chat/tune.py [MODEL_FOLDER]
"""

import sys
from pathlib import Path

from skerry import Client, JobSpec

NEW_QUESTIONS = ["What is the capital of Japan?", "What do cats eat?", "Who painted the Mona Lisa?"]


def train(folder: str) -> Path:
    with Client() as client:
        job = client.submit(JobSpec.from_file(Path(__file__).with_name("job.yaml")))
        for event in job.events():
            if event.type == "data":
                print(f"{event.documents} chats; {event.targets} of {event.tokens} tokens count")
            elif event.type == "step" and event.loss is not None:
                print(f"step {event.step}: loss {event.loss:.3f}")
        return job.download(folder)


def ask(folder: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for question in NEW_QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0]
        answer = tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        print(f"Q: {question}\nA: {answer}")


if __name__ == "__main__":
    ask(train(sys.argv[1] if len(sys.argv) > 1 else "out/sailor"))
