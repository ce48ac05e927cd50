"""Tiny random language models of each supported family, and texts and jobs for them."""

import json

import numpy as np
import pandas as pd

from mpc_service.common.language.files import locate, pin_of

FAMILIES = ["llama", "qwen2", "qwen3", "gpt2"]
POSITIONS = 256
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
ANY_MODEL = b"auto_approve: all\nlanguage_models: any\n"

_NAMES = ["Mill", "Eagle", "Vaults", "Phoenix", "Olive", "Punter"]
_FOODS = ["French", "Indian", "Italian", "English"]
_AREAS = ["river", "station", "market"]


def restaurants(rows, seed=0):
    """Prompts with formulaic descriptions, for a third as many people."""
    random = np.random.default_rng(seed)
    names, foods, areas = (random.choice(values, rows) for values in (_NAMES, _FOODS, _AREAS))
    tables = random.integers(10, 99, rows)
    return pd.DataFrame(
        {
            "person": [f"p{number}" for number in random.integers(0, max(1, rows // 3), rows)],
            "age": random.integers(20, 80, rows),
            "prompt": [f"{name}, {food}, {count}" for name, food, count in zip(names, foods, tables, strict=True)],
            "text": [
                f"The {name} serves {food} food near the {area}, at {count} tables."
                for name, food, area, count in zip(names, foods, areas, tables, strict=True)
            ],
        }
    )


def as_chats(table, path):
    """Write the same rows as chats in JSON Lines."""
    with path.open("w") as file:
        for row in table.itertuples():
            messages = [{"role": "user", "content": row.prompt}, {"role": "assistant", "content": row.text}]
            print(json.dumps({"person": row.person, "messages": messages}), file=file)
    return path


def save_model(folder, family, seed=0):
    """Save a model of two blocks with a tokenizer of its own, and give the folder's path."""
    import tokenizers
    import torch
    import transformers

    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = bytes_(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["<|text|>", "<|start|>", "<|end|>"],
        initial_alphabet=bytes_.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(restaurants(200).text.str.replace(r"\d", "", regex=True), trainer)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|text|>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)

    sizes = {"vocab_size": 336, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
    if family == "gpt2":
        sizes |= {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": POSITIONS}
    else:
        sizes |= {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
        sizes |= {"num_key_value_heads": 2, "max_position_embeddings": POSITIONS}
    if family == "qwen3":
        sizes["head_dim"] = 24
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model.save_pretrained(folder)
    return str(folder)


def pinned(base, **keys):
    return {"kind": "language", "base": base, "pin": pin_of(base, locate(base)).model_dump(), **keys}


def language_job(model, form="pairs", data=None, privacy=None, **keys):
    columns = {
        "pairs": {"features": {"prompt": {"type": "text"}}, "label": {"column": "text", "type": "text"}},
        "documents": {"label": {"column": "text", "type": "text"}},
        "chat": {"label": {"column": "messages", "type": "chat"}},
    }
    job = {"data": columns[form] | (data or {}), "model": model, "privacy": {"epsilon": 8} | (privacy or {})}
    if keys.get("task", "train") == "train":
        job["training"] = {"steps": 4, "batch_size": 16}
    return job | keys
