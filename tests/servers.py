"""A running tq-serve on localhost, with the official client."""

import contextlib
import socket
import subprocess
import sys
import time

import openai

from helpers import child_environment


class Server:
    def __init__(self, process, log, port, model):
        self.process, self.log, self.model = process, log, model
        self.client = openai.OpenAI(base_url=f"http://localhost:{port}/v1", api_key="none", max_retries=0, timeout=300)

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
def running_server(flags, model, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log, command = folder / "log", [sys.executable, "-m", "tq_hf.serving.command", "--port", str(port), *flags, model]
    environment = child_environment() | {"HF_ASSETS_CACHE": str(folder / "assets")}
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            running = Server(process, log, port, model)
            running.wait_for("Uvicorn running on http://localhost")
            yield running
        finally:
            process.terminate()
