"""A running tq-serve on localhost, with the official client."""

import contextlib
import socket
import subprocess
import sys
import time

import openai
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from helpers import child_environment


class Server:
    def __init__(self, process, log, port, model, key):
        self.process, self.log, self.model = process, log, model
        self.client = openai.OpenAI(base_url=f"http://localhost:{port}/v1", api_key=key, max_retries=0, timeout=300)

    def wait_for(self, text, after=0):
        deadline = time.monotonic() + 300
        while text not in self.log.read_text()[after:]:
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-3000:]
            time.sleep(0.1)

    def ask(self, question, tokens, **options):
        messages = [{"role": "user", "content": question}]
        return self.client.chat.completions.create(
            model=self.model, messages=messages, max_tokens=tokens, temperature=0, **options
        )


@contextlib.contextmanager
def running_server(flags, model, folder, key="none"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log, command = folder / "log", [sys.executable, "-m", "tq_hf.server.command", "--port", str(port), *flags, model]
    environment = child_environment() | {"HF_ASSETS_CACHE": str(folder / "assets")}
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            running = Server(process, log, port, model, key)
            running.wait_for("Uvicorn running on http://localhost")
            running.wait_for("Application startup complete")  # several API servers start later
            yield running
        finally:
            process.terminate()


def byte_tokenizer(*markers):
    """A token a byte, and a template that shows tools as Hermes models' do."""
    core = Tokenizer(
        models.BPE({letter: nth for nth, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|end|>"])
    core.add_tokens(list(markers))
    template = (
        "{% if tools %}Use <tool_call> for {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant: "
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=template)
