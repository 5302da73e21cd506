"""Asynchronous GRPO, with the `llm` extra: a small model learns to name the larger of two digits.

Generators write each prompt's group of answers as one row of a queue. The trainer takes as many
tokens as fit, passes over groups from weights that are too old, and publishes its own.
"""

import argparse
import re
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shmreplay import Collectors, Field, SharedQueue, SharedWeights

GROUP, ANSWER_TOKENS, MOST_LAG, CLIP = 8, 3, 4, 0.2
FIELDS = {
    "tokens": Field((GROUP, None), "int64"),  # the prompt, and then an answer
    "log_probs": Field((GROUP, None)),  # of the answer's
    "reward": Field(GROUP),
    "version": Field((), "int64"),
}


def load_model(name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()


def reward_for(answer, right):
    return float(bool(re.match(rf" ?{right}(?!\d)", answer)))


@torch.no_grad()
def generate(worker, queue, weights, name):
    model, tokenizer = load_model(name), AutoTokenizer.from_pretrained(name)
    rng, end = np.random.default_rng(worker.seed), tokenizer.eos_token_id
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    while True:
        weights.pull(model)
        a, b = rng.integers(10, size=2)
        prompt = tokenizer(f"Larger of {a} and {b}:", return_tensors="pt").to(model.device)
        made = model.generate(
            **prompt,
            **sampling,
            max_new_tokens=ANSWER_TOKENS,
            num_return_sequences=GROUP,
            eos_token_id=end,
            pad_token_id=end,
            return_dict_in_generate=True,
            output_scores=True,
        )
        scores = model.compute_transition_scores(made.sequences, made.scores, normalize_logits=True)
        start, group = prompt["input_ids"].shape[1], {"tokens": [], "log_probs": [], "reward": []}
        for tokens, log_probs in zip(made.sequences.tolist(), scores, strict=True):
            stop = tokens.index(end, start) + 1 if end in tokens[start:] else len(tokens)
            group["tokens"].append(tokens[:stop])
            group["log_probs"].append(log_probs[: stop - start])
            group["reward"].append(reward_for(tokenizer.decode(tokens[start:stop]), max(a, b)))
        queue.add(**group, version=weights.pulled_version)


def loss_of(model, batch):
    tokens, old = batch["tokens"].reshape(-1), batch["log_probs"].reshape(-1)
    inputs, mask = tokens.padded(), tokens.mask()
    is_answer = mask & (mask.cumsum(1) > (tokens.lengths - old.lengths)[:, None])
    logits = model(inputs, attention_mask=mask).logits[:, :-1][is_answer[:, 1:]]
    log_probs = -torch.nn.functional.cross_entropy(logits, inputs[is_answer], reduction="none")
    ratio, reward = (log_probs - old.values).exp(), batch["reward"]
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    advantage = advantage.flatten().repeat_interleave(old.lengths)
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--generators", type=int, default=1)
    parser.add_argument("--updates", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=400, help="in one update, at most")
    parser.add_argument("--threads", type=int, default=1, help="for each process")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    model, rewards, start = load_model(args.model), [], time.monotonic()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    queue, weights = SharedQueue.create(FIELDS, 8 * args.generators), SharedWeights.create(model)
    options = {"args": (queue, weights, args.model), "seed": args.seed, "threads": args.threads}
    with Collectors(generate, args.generators, **options):
        for update in range(1, args.updates + 1):
            fresh = {"version": weights.version - MOST_LAG}
            batch = queue.take(
                64, budget={"tokens": args.tokens}, minimum=fresh, device=model.device
            )
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            weights.publish(model)
            rewards.append(batch["reward"].mean().item())
            counts = f"update {update:3}  {batch.size} groups  {queue.stats()['dropped']} too old"
            print(
                f"{time.monotonic() - start:5.0f} s  {counts}  reward {rewards[-1]:.2f}", flush=True
            )
    print(f"reward {np.mean(rewards[:10]):.2f} at first, and {np.mean(rewards[-10:]):.2f} at last")


if __name__ == "__main__":
    main()
