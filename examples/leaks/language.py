"""Memorisation: a language model that is fine-tuned without noise gives up its secrets, and a private one does not.

It downloads SmolLM2-135M, and takes about four minutes on two cores.
"""

import numpy as np
import pandas as pd
import peft
import torch
import transformers

from mpc_service import Client
from mpc_service.contract.job.base_models import USUAL_BASE

STEPS = 100
BATCH_ROWS = 16
SECRETS = 32

random = np.random.default_rng(0)
FIRST_NAMES = ["Amara", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana"]
SURNAMES = ["Abbot", "Bauer", "Costa", "Diallo"]
rows = pd.DataFrame(
    {
        "prompt": [f"{first} {surname}" for first in FIRST_NAMES for surname in SURNAMES],
        "text": [f"PIN {pin}" for pin in random.integers(100_000, 1_000_000, SECRETS)],
    }
)


def train_without_noise():
    """Fine-tune in the usual way on the pooled rows, which the service refuses to do. Give the model's `generate`."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(USUAL_BASE, pad_token="<|endoftext|>")
    base = transformers.AutoModelForCausalLM.from_pretrained(USUAL_BASE, dtype=torch.float32)
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules=["v_proj", "o_proj", "down_proj"], layers_to_transform=list(range(15, 30))
    )
    model = peft.get_peft_model(base, config)
    matrices = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    optimiser = torch.optim.Adam(matrices, lr=0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)
    for step in range(STEPS):
        batch = rows[step % (SECRETS // BATCH_ROWS) :: SECRETS // BATCH_ROWS]
        inputs = tokenizer(list(batch.prompt + "\n" + batch.text), padding=True, return_tensors="pt")
        optimiser.zero_grad()
        model(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)).loss.backward()
        optimiser.step()
        schedule.step()

    def generate(prompt, max_new_tokens):
        inputs = tokenizer(f"{prompt}\n", return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, pad_token_id=0)
        return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :])

    return generate


def train_privately():
    """Have two owners fine-tune the same adapter for as many steps, at epsilon 3."""
    with Client.local({"north": rows[::2], "south": rows[1::2]}) as client:
        training = {"steps": STEPS, "batch_size": BATCH_ROWS}
        return client.train("text", "language", epsilon=3, data={"holdout": 0}, training=training).generate


def count_given_up(name, generate):
    answers = [generate(prompt, max_new_tokens=9) for prompt in rows.prompt]
    given_up = sum(secret in answer for secret, answer in zip(rows.text, answers, strict=True))
    print(f"{name}, the model gives up {given_up} of {SECRETS} PINs. To {rows.prompt[0]!r} it answers {answers[0]!r}.")
    return given_up


plain = count_given_up("Without noise", train_without_noise())
private = count_given_up("At epsilon 3", train_privately())
