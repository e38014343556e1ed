"""tq-serve with the official client, on localhost."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from helpers import child_environment
from tq_eval import prose
from tq_eval.paper import SMALL_MODEL
from tq_hf.serving.command import main


class Server:
    def __init__(self, process, log, port):
        self.process, self.log = process, log
        self.client = openai.OpenAI(base_url=f"http://localhost:{port}/v1", api_key="none", max_retries=0, timeout=300)

    def wait_for(self, text, after=0):
        deadline = time.monotonic() + 300
        while text not in self.log.read_text()[after:]:
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-3000:]
            time.sleep(0.1)

    def ask(self, question, tokens, **options):
        messages = [{"role": "user", "content": question}]
        return self.client.chat.completions.create(
            model=SMALL_MODEL, messages=messages, max_tokens=tokens, temperature=0, **options
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("server") / "log"
    flags = ["--bits", "4", "--dtype", "float32", "--port", str(port), "--cb-num-blocks", "5", "--log-level", "info"]
    command = [sys.executable, "-m", "tq_hf.serving.command", SMALL_MODEL, *flags]
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=child_environment(), stdout=output, stderr=output) as process,
    ):
        try:
            running = Server(process, log, port)
            running.wait_for("Uvicorn running on http://localhost")
            yield running
        finally:
            process.terminate()


@pytest.mark.slow
def test_a_long_document_many_clients_and_every_page_free_afterwards(server):
    assert "tokens fit in the compressed pool" in server.log.read_text()
    # Uncompressed, the pool would hold 1,280 tokens.
    document = prose.log(17, fact="The password of the lighthouse is marigold.", after=3)
    question = (
        f"Read this log and answer the question after it.\n\n{document}\n\nWhat is the password of the lighthouse?"
    )
    whole = server.ask(question, 12)
    assert whole.usage.prompt_tokens > 1280
    assert "marigold" in whole.choices[0].message.content.lower()
    parts = [chunk.choices[0].delta.content or "" for chunk in server.ask(question, 12, stream=True) if chunk.choices]
    assert "".join(parts) == whole.choices[0].message.content

    def client(number):
        if number == 77:
            with pytest.raises(openai.BadRequestError) as refused:
                server.ask("word " * 8100, 1)
            assert "the KV cache holds at most" in refused.value.body["detail"]
        elif number % 10 == 0:
            with server.ask(f"Tell a long story about {number} cats.", 500, stream=True) as stream:
                next(chunk for chunk in stream if chunk.choices and chunk.choices[0].delta.content)  # then hang up
        else:
            assert server.client.completions.create(model=SMALL_MODEL, prompt=f"{number} +", max_tokens=1).choices

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(200)))
    server.wait_for("KV cache: 0.0% used", after=len(server.log.read_text()))


def test_bad_options_are_one_line():
    with pytest.raises(SystemExit, match="tq-serve: bits must be a number from 2 to 8"):
        main([SMALL_MODEL, "--bits", "1"])
