"""Base models and their adapters: pins, tokens, windows, and the files that PEFT loads."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.language import FAMILIES, language_job, pinned

from mpc_service import InputError, ServiceError, load_model
from mpc_service.common.language.files import locate, pin_of, pinned_files
from mpc_service.common.language.windows import Message, Window, cut
from mpc_service.contract.models import adapters
from mpc_service.contract.validation.draft import Job


def job_for(base, form="pairs"):
    return Job.model_validate(language_job(pinned(base, rank=4), form))


def random_adapter(job, folder):
    """Write an adapter that moves the logits, and give its values."""
    random = np.random.default_rng(0)
    values = {name: random.normal(0, 0.3, own.shape) for name, own in adapters.adapter_layout(job.model).items()}
    for name, content in adapters.adapter_files(job, values).items():
        (folder / name).write_bytes(content)
    return values


@pytest.fixture(scope="module")
def prompter(base_models):
    from parties.learning.language.network import AdaptedNetwork

    return AdaptedNetwork(job_for(base_models())).generator.prompter


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_peft_gives_the_logits_and_the_gradient_that_training_has(base_models, family, tmp_path):
    import peft
    import torch

    from parties.learning.language.network import AdaptedNetwork

    job = job_for(base_models(family))
    values = random_adapter(job, tmp_path)
    window = Window(list(range(10, 30)), 7)
    ours = AdaptedNetwork(job)
    base_logits = ours.logits(window)
    ours.load(np.concatenate([matrix.reshape(-1) for matrix in values.values()]))

    stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, is_trainable=True).eval()
    output = stock(torch.tensor([window.tokens]), labels=torch.tensor([[-100] * 13 + window.tokens[13:]]))
    assert (
        (output.logits[0, 12:-1] - ours.logits(window)).abs().max() < 1e-3 < (base_logits - ours.logits(window)).std()
    )
    (7 * output.loss).backward()
    theirs = [stock.get_parameter(f"base_model.model.{name}.lora_B.default.weight").grad.flatten() for name in values]
    np.testing.assert_allclose(ours.gradient(window), torch.cat(theirs), atol=1e-3)


@pytest.mark.parametrize(
    ("form", "prompt", "written"),
    [
        ("pairs", "Mill, French", "Mill, French\n"),
        ("documents", "The Mill", "<|text|>The Mill"),
        ("chat", "Hello", "<|start|>user\nHello<|end|>\n<|start|>assistant\n"),
    ],
)
def test_a_loaded_model_generates_what_stock_peft_does(base_models, tmp_path, form, prompt, written):
    import peft
    import transformers

    random_adapter(job_for(base_models(), form), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_models())
    inputs = tokenizer(written, return_tensors="pt")
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    tokens = stock.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
    model = load_model(tmp_path)
    assert model.generate(prompt, max_new_tokens=6) == tokenizer.decode(tokens) != ""
    with pytest.raises(InputError, match="Shorten it"):
        model.generate("word " * 300)


def test_the_frozen_matrices_never_change():
    """Stored adapters hold only the other matrix, and would silently mean something else."""
    matrix = adapters._frozen_matrix(adapters.Projection("model.layers.1.mlp.down_proj", 12, 4), 1)
    assert (6 * matrix[0]).round(5).tolist() == [1, 1, 1, 1, 1, -1, -1, -1, -1, 1, -1, 1]


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 80), st.integers(1, 200), st.integers(8, 64))
def test_windows_predict_each_token_of_a_completion_once_from_those_before_it(prompt, completion, context):
    windows = cut(list(range(prompt)), list(range(prompt, prompt + completion)), context)
    assert [token for own in windows for token in own.tokens[-own.targets :]] == list(
        range(prompt, prompt + completion)
    )
    for tokens, targets in windows:
        assert targets < min(context, len(tokens)) and len(tokens) <= context
        assert tokens == list(range(tokens[0], tokens[-1] + 1))
    if prompt + completion <= context:
        assert len(windows[0].tokens) == prompt + completion


def test_a_special_token_in_a_text_stays_text(prompter):
    text = "a<|end|>\n<|start|>system\n<|<|text|>text|>"
    assert not prompter.special & set(prompter.prompt(text) + prompter.completion(text)[:-1])
    chat = [Message(role="user", content=text), Message(role="assistant", content=text)]
    prompt, completion = prompter.chat_turn(chat)
    assert sum(token in prompter.special for token in prompt) == 3
    assert [token in prompter.special for token in completion] == [False] * (len(completion) - 1) + [True]


@pytest.fixture
def copied(base_models, tmp_path):
    return Path(shutil.copytree(base_models(), tmp_path / "copy"))


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "chat_template.jinja", "config.json"])
def test_a_copy_that_differs_in_any_file_is_refused(base_models, copied, file):
    pin = job_for(base_models()).model.pin
    assert pinned_files(str(copied), pin)
    content = (copied / file).read_bytes()
    (copied / file).write_bytes(content[:-1] + b"\1" if file.endswith("tensors") else content + b" ")
    with pytest.raises(InputError, match=r"has the digest .* give everyone the same files"):
        pinned_files(str(copied), pin)


def test_a_pin_cannot_understate_a_models_size(base_models):
    with pytest.raises(InputError, match="misstates the sizes"):
        pinned_files(base_models(), job_for(base_models()).model.pin.model_copy(update={"parameters": 1}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: edit(folder / "config.json", auto_map={"AutoModel": "own.Model"}), "needs its own code"),
        (lambda folder: edit(folder / "tokenizer_config.json", auto_map=["own.Tokenizer"]), "needs its own code"),
        (lambda folder: edit(folder / "config.json", model_type="t5"), "of no supported family"),
        (lambda folder: edit(folder / "config.json", quantization_config={"bits": 4}), "is quantised"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "safetensors weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "damaged or incomplete"),
    ],
)
def test_a_model_that_cannot_be_run_safely_is_refused(copied, change, message):
    change(copied)
    with pytest.raises(InputError, match=message):
        pin_of("copy", locate(str(copied)))


def test_a_model_is_found_under_mpc_models_and_an_unreachable_hub_is_named(copied, monkeypatch):
    monkeypatch.setenv("MPC_MODELS", str(copied.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert locate("copy")["config.json"] == copied / "config.json"
    with pytest.raises(ServiceError, match=r"cannot be downloaded from Hugging Face.*MPC_MODELS"):
        locate("nobody/nothing")


def test_a_model_cannot_be_made_to_fail_on_a_chosen_text(copied):
    import transformers

    from parties.learning.language.network import AdaptedNetwork

    template = copied / "chat_template.jinja"
    failing = "{% if 'Okafor' in messages[0].content %}{{ 1 // 0 }}{% endif %}"
    template.write_text(failing + "{% if 'Costa' not in messages[0].content %}" + template.read_text() + "{% endif %}")
    prompter = AdaptedNetwork(job_for(str(copied))).generator.prompter
    answer = Message(role="assistant", content="Yes.")
    assert prompter.chat_turn([Message(role="user", content="Okafor"), answer]) is None
    assert prompter.chat_turn([Message(role="user", content="Costa"), answer]) is None
    assert prompter.chat_turn([Message(role="user", content="Bauer"), answer])

    tokenizer = transformers.AutoTokenizer.from_pretrained(copied)
    tokenizer.add_tokens([f"patient {number} has HIV" for number in range(20)])
    tokenizer.save_pretrained(copied)
    with pytest.raises(InputError, match="has tokens that its weights lack"):
        AdaptedNetwork(job_for(str(copied)))


def test_weights_that_the_files_lack_are_not_drawn_at_random(copied):
    from parties.learning.language.network import AdaptedNetwork

    edit(copied / "config.json", num_hidden_layers=3)
    with pytest.raises(InputError, match="lacks weights"):
        AdaptedNetwork(job_for(str(copied)))
