"""prefix_cache, when the model changes between calls."""

import contextlib
import copy
import io
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from families import FAMILIES, tiny_family
from helpers import ask, llama_config, relative_error, tiny_model
from tq_hf import TurboQuantCache, enable
from tq_hf.identity import state
from tq_hf.identity.scopes import current_scope
from tq_hf.identity.state import state_of

PROMPT = torch.randint(1, 128, (1, 260), generator=torch.Generator().manual_seed(0))


def projection(model):
    return model.model.layers[0].self_attn.k_proj


def train_with_a_fused_optimizer(model):
    with torch.enable_grad():
        model(PROMPT[:, :20], labels=PROMPT[:, :20]).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()
    model.zero_grad()


def write_in_inference_mode(model):
    with torch.inference_mode():
        projection(model).weight.data.add_(0.05)


def swap_two_rows(model):
    weight = projection(model).weight.data
    weight[[0, 1]] = weight[[1, 0]]


def swap_two_layers(model):
    layers = model.model.layers
    layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp


def change_the_scale(model):
    model.model.layers[0].self_attn.scaling *= 2


CHANGES = {
    "fused AdamW": train_with_a_fused_optimizer,
    "data": lambda model: projection(model).weight.data.mul_(1.5),
    "inference mode": write_in_inference_mode,
    "signs": lambda model: projection(model).weight.data.neg_(),
    "one value": lambda model: projection(model).weight.data[77, 33].add_(3),
    "rows": swap_two_rows,
    "layers": swap_two_layers,
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "an attribute": change_the_scale,
    "an activation": lambda model: setattr(
        model.model.layers[0].mlp, "act_fn", torch.nn.Softplus(torch.rand(1).item())
    ),
}


@contextlib.contextmanager
def steered(model):
    with model.model.layers[0].mlp.register_forward_hook(lambda module, given, output: output + 1):
        yield


@contextlib.contextmanager
def steered_everywhere(model):
    def steer(module, given, output):
        return output + 1 if module is projection(model) else None

    with torch.nn.modules.module.register_module_forward_hook(steer):
        yield


@contextlib.contextmanager
def forward_replaced(model):
    with mock.patch.object(model.model.layers[0].mlp, "forward", lambda hidden: hidden):
        yield


@contextlib.contextmanager
def class_patched(model):
    with mock.patch.object(type(model.model.layers[0].mlp), "forward", lambda self, hidden: hidden):
        yield


FOR_A_CALL = {
    "a hook": steered,
    "a global hook": steered_everywhere,
    "a forward": forward_replaced,
    "a class": class_patched,
    "autocast": lambda model: torch.autocast("cpu", torch.float16),
}


def checked_reads(model, **options):
    """Of a call whose logits must be those of a fresh cache."""
    read, output = ask(model, PROMPT, **options)
    _, fresh = ask(model, PROMPT, past_key_values=TurboQuantCache(model.config, bits=8), **options)
    assert relative_error(output.logits[0], fresh.logits[0]) < 0.03
    return read


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_misses_once(change):
    model = tiny_model()
    with enable(model, bits=8, prefix_cache=1e8):
        assert [checked_reads(model), checked_reads(model)] == [260, 1]
        CHANGES[change](model)
        assert [checked_reads(model), checked_reads(model)] == [260, 1]


@pytest.mark.parametrize("change", FOR_A_CALL)
def test_a_change_for_one_call_neither_takes_a_prefix_nor_spoils_it(change):
    model = tiny_model()
    with enable(model, bits=8, prefix_cache=1e8):
        checked_reads(model)
        with FOR_A_CALL[change](model):
            assert checked_reads(model) == 260
        assert checked_reads(model) == 1


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*CHANGES, *FOR_A_CALL, "nothing", "undo"]), min_size=3, max_size=6))
def test_calls_among_random_changes_answer_as_a_fresh_cache_does(steps):
    model = tiny_model()
    original = copy.deepcopy(model.state_dict())
    with enable(model, bits=8, prefix_cache=1e8):
        checked_reads(model)
        for step in steps:
            if step in CHANGES:
                CHANGES[step](model)
            if step == "undo":
                model.load_state_dict(original)
            with FOR_A_CALL.get(step, contextlib.nullcontext)(model):
                checked_reads(model)


def test_each_adapter_has_its_own_prefixes():
    lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=["k_proj", "v_proj"])
    model = get_peft_model(tiny_model(), lora)
    model.add_adapter("other", lora)
    with enable(model.eval(), bits=8, prefix_cache=1e8):
        assert [checked_reads(model), checked_reads(model)] == [260, 1]
        assert checked_reads(model, adapter_names=["other"]) == 260
        with model.disable_adapter():
            assert checked_reads(model) == 260
        model.set_adapter("other")
        assert checked_reads(model) == 260
        model.set_adapter("default")
        assert checked_reads(model) == 1
        assert checked_reads(model.merge_and_unload()) == 260


def test_a_scope_finds_only_its_own_prefixes():
    model, reads = tiny_model(), []
    with enable(model, prefix_cache=1e8):
        for scope in ("a", "b", "a", ""):
            current_scope.set(scope)
            reads.append(ask(model, PROMPT)[0])
    assert reads == [260, 260, 1, 260]


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llava"}))  # it is no causal language model
def test_generating_leaves_a_models_state_as_it_was(family):
    model = tiny_family(family)
    before = state_of(model)
    model.generate(PROMPT[:, :20], max_new_tokens=2, output_hidden_states=True, return_dict_in_generate=True)
    assert before.doubt is None
    assert state_of(model) == before


def test_a_copy_of_a_model_has_its_state():
    model, file = tiny_model(), io.BytesIO()
    torch.save(model, file)
    assert state_of(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) == state_of(model)


def test_weights_that_cannot_be_read_and_dropout_are_doubts():
    assert "cannot be read" in state_of(tiny_model().to("meta")).doubt
    assert "dropout" in state_of(tiny_model(llama_config(attention_dropout=0.1)).train()).doubt


def test_no_weight_is_read_without_prefix_cache():
    model = tiny_model()
    with enable(model), mock.patch.object(state, "checksums") as checksums:
        model.generate(PROMPT, max_new_tokens=2)
    checksums.assert_not_called()
