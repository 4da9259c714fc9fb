"""transformers as the oracle, and as the writer of checkpoints."""

import functools
import json

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from nebulajax.models.loading.built_in import EOS_TOKEN_ID, byte_tokenizer
from tests.support.noise import gumbel_noise

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 267,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": EOS_TOKEN_ID,
}


def random_model(family, seed=0, dtype=torch.float32, **changes):
    """The norms are random too, and attention is sharp enough that wrong KV changes the text."""
    config = transformers.AutoConfig.for_model(family, **SMALL | changes)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.uniform_(0.8, 2.0, generator=generator)
            else:
                bound = 2 / parameter.shape[1] ** 0.5
                parameter.uniform_(-bound, bound, generator=generator)
    return model.eval()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().loaded.save_pretrained(folder)
    return folder


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in drop}))


@functools.lru_cache(maxsize=2)
def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def logits(name, token_ids):
    with torch.no_grad():
        return load(name)(torch.tensor([token_ids])).logits[0].numpy()


def greedy(name, prompt, max_tokens, ignore_eos=False):
    model, ids = load(name), torch.tensor([prompt])
    options = {"eos_token_id": model.config.vocab_size + 1} if ignore_eos else {}
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=max_tokens,
        pad_token_id=0,
        **options,
    )
    return output[0, len(prompt) :].tolist()


def probabilities(scores, temperature, top_k, top_p, min_p=0):
    """What transformers samples from, given a batch of logits."""
    warpers = [transformers.TemperatureLogitsWarper(float(temperature))]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    warpers += [transformers.MinPLogitsWarper(min_p)] if min_p else []
    scores = torch.tensor(scores, dtype=torch.float64)
    for warper in warpers:
        scores = warper(None, scores)
    return scores.softmax(-1).numpy()


def seeded_choices(name, prompt, output, params):
    """The token that `params` should draw after the prompt, and after each start of `output`."""
    chances = probabilities(
        logits(name, prompt + output[:-1])[len(prompt) - 1 :],
        params.temperature or 1,
        params.top_k or 0,
        params.top_p or 1,
    )
    with np.errstate(divide="ignore"):
        return [
            int(np.argmax(np.log(row) + gumbel_noise(params.seed, position, len(row))))
            for position, row in enumerate(chances, len(prompt))
        ]
