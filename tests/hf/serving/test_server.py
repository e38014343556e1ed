"""tq-serve on a real model."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from servers import running_server
from tq_eval.inputs import prose
from tq_eval.inputs.paper import SMALL_MODEL


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--bits", "4", "--dtype", "float32", "--cb-num-blocks", "5", "--log-level", "info"]
    with running_server(flags, SMALL_MODEL, tmp_path_factory.mktemp("server")) as running:
        yield running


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
            assert "the KV cache holds at most" in refused.value.body["message"]
        elif number % 10 == 0:
            with server.ask(f"Tell a long story about {number} cats.", 500, stream=True) as stream:
                next(chunk for chunk in stream if chunk.choices and chunk.choices[0].delta.content)  # then hang up
        else:
            assert server.client.completions.create(model=SMALL_MODEL, prompt=f"{number} +", max_tokens=1).choices

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(200)))
    server.wait_for("KV cache: 0.0% used", after=len(server.log.read_text()))
