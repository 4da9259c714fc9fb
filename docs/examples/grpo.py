"""Teaches SmolLM2-135M to subtract, by GRPO (arXiv 2402.03300). nebulajax makes the rollouts.

python docs/examples/grpo.py --steps=30
"""

import random
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging

from nebulajax import LLM, CompletionOutput, RequestOutput, SamplingParams
from nebulajax.rollouts.policy import Params, PolicyModel

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "the model to train")
STEPS = flags.DEFINE_integer("steps", 30, "how many updates to make")

QUESTIONS_A_STEP = 8
TRAINED_GROUPS = 3  # Of those, the ones whose rewards vary most. Equal rewards teach nothing.
GROUP = 8  # Answers to each question.
HELD_OUT = 200
NEW_TOKENS = 32
LENGTH = 60  # Of a prompt with its answer, at most.

Question = tuple[int, int]


def ask(llm: LLM, questions: list[Question], params: SamplingParams) -> list[RequestOutput]:
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"What is {a} - {b}?"}] for a, b in questions]
    return llm.chat(chats, params, use_tqdm=False)


def reward(question: Question, answer: CompletionOutput) -> float:
    """Whether the answer's last number is the difference."""
    numbers = re.findall(r"\d+", answer.text)
    return float(bool(numbers) and int(numbers[-1]) == question[0] - question[1])


def evaluate(llm: LLM, questions: list[Question]) -> float:
    results = ask(llm, questions, SamplingParams(max_tokens=NEW_TOKENS, temperature=0))
    return np.mean([reward(q, r.outputs[0]) for q, r in zip(questions, results, strict=True)])


def as_batch(questions: list[Question], results: list[RequestOutput]) -> dict[str, np.ndarray]:
    groups = [
        (np.array([reward(question, answer) for answer in result.outputs]), result)
        for question, result in zip(questions, results, strict=True)
    ]
    rows = []
    for rewards, result in sorted(groups, key=lambda group: group[0].std())[-TRAINED_GROUPS:]:
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        for answer, advantage in zip(result.outputs, advantages, strict=True):
            tokens = result.prompt_token_ids + answer.token_ids
            scores = zip(answer.token_ids, answer.logprobs, strict=True)
            sampled = [logprobs[token].logprob for token, logprobs in scores]
            row = {
                "token_ids": np.pad(tokens, (0, LENGTH - len(tokens))),
                "positions": len(result.prompt_token_ids) + np.arange(NEW_TOKENS),
                "sampled_logprobs": np.pad(sampled, (0, NEW_TOKENS - len(sampled))),
                "is_answer": np.arange(NEW_TOKENS) < len(sampled),
                "advantages": [advantage],
            }
            rows.append(row)
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    questions = [(a, b) for a in range(10, 100) for b in range(1, 10)]
    generator = random.Random(0)
    generator.shuffle(questions)
    held_out = questions[:HELD_OUT]
    training = questions[HELD_OUT:]

    policy = PolicyModel(MODEL.value)
    params = policy.initial_params()
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-5))
    state = optimizer.init(params)

    def loss(params: Params, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logprobs = policy.logprobs(params, batch["token_ids"], batch["positions"])
        gaps = jnp.where(batch["is_answer"], logprobs - batch["sampled_logprobs"], 0)
        ratios = jnp.exp(gaps)
        advantages = batch["advantages"]
        gains = jnp.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages)
        return -gains.mean(where=batch["is_answer"]), jnp.abs(gaps).max()

    @jax.jit(donate_argnums=(0, 1))
    def train(params: Params, state: optax.OptState, batch: dict[str, jax.Array]) -> tuple:
        gradients, gap = jax.grad(loss, has_aux=True)(params, batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, gap

    sampling = SamplingParams(max_tokens=NEW_TOKENS, n=GROUP, temperature=1, logprobs=0)
    options = {"weight_dtype": "float32", "generation_config": "none", "max_model_len": 64}
    options["max_target_batch"] = QUESTIONS_A_STEP * GROUP
    with LLM(MODEL.value, seed=0, gpu_memory_utilization=0.2, **options) as llm:
        print(f"Held out, before: {evaluate(llm, held_out):.0%} right")
        began_s = time.monotonic()
        for step in range(1, STEPS.value + 1):
            asked = generator.sample(training, QUESTIONS_A_STEP)
            params, state, gap = train(params, state, as_batch(asked, ask(llm, asked, sampling)))
            llm.update_weights(params)
            seconds = time.monotonic() - began_s
            print(f"Step {step}, {seconds:.0f} s: the sampler's logprobs are within {gap:.2e}")
            if step % 10 == 0 or step == STEPS.value:
                print(f"Held out: {evaluate(llm, held_out):.0%} right")


if __name__ == "__main__":
    app.run(main)
