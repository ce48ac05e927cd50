"""Fine-tunes a language model on E2E by the reference job, scores it on the test file, and times an owner's step.

The scoring uses stock transformers and peft alone. It ends with status 1 if a figure misses its target.
"""

import argparse
import json
import math
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import opacus
import pandas as pd
import peft
import sacrebleu
import torch
import transformers
from jobs import markdown
from memory import peak_memory
from rich.console import Console

from mpc_service import Client
from mpc_service.client.local_members import LocalMembers
from mpc_service.contract.job.base_models import KNOWN_BASES
from mpc_service.contract.models import adapters
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.validation.draft import parse_job
from parties.learning.inputs import OwnTexts, TextRow
from parties.learning.language.sums import LanguageSums
from parties.privacy.clipping import GRADIENT_SCALE

TEST_ROWS = 500
BLEU_PROMPTS = 100
SHOTS = 5
SHOT_DRAWS = 3
OWNER_ROWS = 48  # One of two owners' part of a step.
OPACUS_BATCHES = (4, 8, 16)


def read(options, name):
    return pd.read_csv(options.reference / f"data/e2e/{name}.csv.gz")


def trained_plan(options):
    return Plan.model_validate_json(json.loads((options.out / "result.json").read_text())["receipts"]["plan"])


def base_model(plan):
    base = plan.model.settings.base
    revision = KNOWN_BASES[base].revision
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, revision=revision)
    return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(base, revision=revision, dtype=torch.float32)


def train(options):
    """Run the job, and then what a consortium would run to see its worth."""
    job = parse_job((options.reference / "jobs/e2e-private.yaml").read_bytes(), False).model_dump(exclude_unset=True)
    table = read(options, "train").sample(frac=1, random_state=0)
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{name}.csv") for name in ("north", "south")}
        for rank, file in enumerate(files.values()):
            table[rank::2].to_csv(file, index=False)
        with LocalMembers(files, "e2e") as members:
            client = Client(members.url, members.token)
            print(*client.quote(job).lines, sep="\n")
            with peak_memory(members.processes, seconds=20) as peaks:
                finished = client.run(job)
            finished.save(options.out)
            print(finished.summary())
            print("Peak GB:", {name: round(size / 1e9, 2) for name, size in peaks.items()})
            print(f"Seconds a step: {finished.result.cost.training_seconds / finished.result.cost.steps:.1f}")

            data = {"dataset": "e2e", "features": job["data"]["features"], "label": job["data"]["label"]}
            examples = table.sample(SHOTS, random_state=0).to_dict("records")
            models = {
                "zero-shot": job["model"],
                "five-shot": job["model"] | {"examples": examples},
                "adapter": {"id": finished.model_id},
            }
            for name, model in models.items():
                evaluation = {"task": "evaluate", "data": data | {"scored_rows": 400}, "model": model}
                result = client.run(evaluation | {"privacy": {"epsilon": 1}}, progress=False).result
                low, high = result.metrics.perplexity_interval
                print(f"{name}: {result.metrics.perplexity:.2f} ({low:.2f} to {high:.2f}), {result.cost.seconds:.0f} s")

            # With a batch of one row, a step is little but its noise, its masks, its messages and its checkpoint.
            bare = job | {"data": data | {"holdout": 0}, "training": {"steps": 50, "batch_size": 1}}
            cost = client.run(bare, progress=False).result.cost
            print(f"Seconds a step with a batch of one row: {cost.training_seconds / cost.steps:.2f}")
    return max(peaks.values()) <= 3e9


@torch.no_grad()
def perplexities(tokenizer, model, rows, start):
    """Without and with the token that ends a text. A prompted model has been shown an empty line in its place."""
    losses = []
    for row in rows.itertuples():
        prompt = tokenizer.encode(f"{start}{row.prompt}\n")
        targets = [*tokenizer.encode(row.text), tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + targets[:-1]]), logits_to_keep=len(targets)).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="none"))
    return math.exp(torch.cat([own[:-1] for own in losses]).mean()), math.exp(torch.cat(losses).mean())


@torch.no_grad()
def bleu(tokenizer, model, references, start):
    """Of the first line that greedy decoding gives, against all of a prompt's texts."""
    tokenizer.pad_token = tokenizer.eos_token
    ends = [tokenizer.eos_token_id, *tokenizer.encode("\n"), *tokenizer.encode("\n\n")]
    prompts = [f"{start}{prompt}\n" for prompt in references]
    written = []
    for first in range(0, len(prompts), 10):
        inputs = tokenizer(prompts[first : first + 10], padding=True, padding_side="left", return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False, eos_token_id=ends, pad_token_id=ends[0])
        written += tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    streams = pd.DataFrame(references.values()).astype(object).T
    streams = streams.where(streams.notna(), None).to_numpy().tolist()
    return sacrebleu.corpus_bleu([text.strip().partition("\n")[0] for text in written], streams).score


def score(options):
    """Five-shot prompting is given the best of a few draws of its examples."""
    test = read(options, "test")
    rows = test.sample(TEST_ROWS, random_state=0)
    texts = test.groupby("prompt").text.agg(list)
    references = texts.sample(BLEU_PROMPTS, random_state=0).to_dict()
    tokenizer, model = base_model(trained_plan(options))
    draws = [read(options, "train").sample(SHOTS, random_state=seed) for seed in range(SHOT_DRAWS)]
    starts = ["".join(f"{row.prompt}\n{row.text}\n\n" for row in shots.itertuples()) for shots in draws]
    best = min(starts, key=lambda start: perplexities(tokenizer, model, rows[:50], start))

    def figures(model, start):
        return (*perplexities(tokenizer, model, rows, start), bleu(tokenizer, model, references, start))

    found = {"Zero-shot": figures(model, ""), "Five-shot": figures(model, best)}
    found["Adapter"] = figures(peft.PeftModel.from_pretrained(model, options.out / adapters.FOLDER), "")
    table = markdown("", "perplexity", "with the end token", "BLEU")
    for name, own in found.items():
        table.add_row(name, f"{own[0]:.2f}", f"{own[1]:.2f}", f"{own[2]:.1f}")
    Console().print(table)
    return found["Adapter"][0] <= min(6.3, 0.75 * found["Five-shot"][0])


def opacus_step(plan, options):
    """Give a function that sums some rows' clipped gradients, of the same matrices, by Opacus's hooks."""
    tokenizer, model = base_model(plan)
    model = peft.PeftModel.from_pretrained(model, options.out / adapters.FOLDER).train()
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_B" in name)
    wrapped = opacus.GradSampleModule(model, loss_reduction="sum")
    descent = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0)
    optimiser = opacus.optimizers.DPOptimizer(
        descent, noise_multiplier=0, max_grad_norm=plan.model.clipping_norm, expected_batch_size=1, loss_reduction="sum"
    )

    def step(rows, batch_size):
        pairs = [(tokenizer.encode(f"{row.prompt}\n"), [*tokenizer.encode(row.text), 0]) for row in rows]
        for first in range(0, len(pairs), batch_size):
            batch = pairs[first : first + batch_size]
            tokens = [torch.tensor(prompt + text) for prompt, text in batch]
            labels = [torch.tensor([-100] * len(prompt) + text) for prompt, text in batch]
            tokens = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)[:, :-1]
            labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)[:, 1:]
            logits = wrapped(tokens, use_cache=False).logits
            losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
            optimiser.zero_grad()
            (losses.view_as(labels).sum(1) / (labels >= 0).sum(1)).sum().backward()
            optimiser.signal_skip_step(first + batch_size < len(pairs))
            optimiser.step()
        return torch.cat([weight.grad.flatten() for weight in optimiser.params]).double().numpy()

    return step


def steps(options):
    """The two take turns on the same rows, on one thread each, and must give the same sum."""
    torch.set_num_threads(1)
    plan = trained_plan(options)
    files = {name: (options.out / adapters.FOLDER / name).read_bytes() for name in adapters.FILES}
    values = adapters.trained_values(plan.model.settings, files)
    parameters = np.concatenate([matrix.reshape(-1) for matrix in values.values()])
    rows = [TextRow(row.prompt, row.text) for row in read(options, "train").sample(500, random_state=0).itertuples()]
    ours = LanguageSums(plan, OwnTexts([[row] for row in rows], []), "cpu", random.Random(0))
    theirs = opacus_step(plan, options)

    seconds = {name: [] for name in ("ours", *OPACUS_BATCHES)}
    for turn in range(3):
        units = np.arange(OWNER_ROWS) + turn * OWNER_ROWS
        started = time.perf_counter()
        own_sum = ours.clipped_sum(parameters, units) * 2.0**-GRADIENT_SCALE
        seconds["ours"].append(time.perf_counter() - started)
        for batch_size in OPACUS_BATCHES:
            started = time.perf_counter()
            their_sum = theirs([rows[unit] for unit in units], batch_size)
            seconds[batch_size].append(time.perf_counter() - started)
            assert np.linalg.norm(own_sum - their_sum) < 0.01 * np.linalg.norm(their_sum)
    medians = {name: statistics.median(own) for name, own in seconds.items()}
    own_seconds = medians.pop("ours")
    print(f"Seconds for {OWNER_ROWS} rows: {own_seconds:.1f}. Opacus, by its batch size: {medians}")
    return min(medians.values()) >= 1.3 * own_seconds


def main():
    parts = {"train": train, "score": score, "steps": steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="The folder with data/ and jobs/.")
    parser.add_argument("--out", type=Path, default=Path("build/e2e"), help="Where the job's result is kept.")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    met = [parts[name](options) for name in options.parts]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
