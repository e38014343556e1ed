import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from helpers import llama_config, tiny_model
from tq_eval.cli import main
from tq_eval.inputs import prose
from tq_eval.tasks.longbench.scores import TASKS


@pytest.fixture(scope="session")
def tokenizer():
    """Like Llama 3's in kind: byte-level, with a BOS that its chat template writes too."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    core.train_from_iterator([prose.log(50)], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    template = "<s>User: {{ messages[0].content }} Model:"
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.fixture(scope="session")
def model_folder(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(llama_config(layers=2, vocab_size=500, max_position_embeddings=1024)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def longbench_folder(tmp_path):
    """Three records a task in LongBench's layout, with prompts.json beside them."""
    folder = tmp_path / "data"
    folder.mkdir()
    for task in TASKS:
        gold = {"answers": ["Paragraph 1"], "all_classes": ["Paragraph 1"] if task == "trec" else None, "length": 99}
        records = [{"context": prose.log(3, seed) + "\u2028{input}", "input": "Who?", **gold} for seed in range(3)]
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        (folder / f"{task}_e.jsonl").write_text(lines, encoding="utf-8")
    (folder / "prompts.json").write_text(json.dumps(dict.fromkeys(TASKS, "{context}\nQ: {input}")))
    return folder


@pytest.fixture
def cli(capsys):
    """Runs tq-eval in this process, and returns what it printed."""

    def run(*arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(cli):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli(*arguments)
        assert "\n" not in stop.value.code
        return stop.value.code

    return run
