"""PEFT as the writer of adapters, and as their oracle."""

import copy

import peft
import torch


def save(model, folder, seed=1, base=None, **settings):
    """Returns the adapted model. The adapter is strong enough to change every answer."""
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings)).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                bound = 0.7 / parameter.shape[-1] ** 0.5
                parameter.uniform_(-bound, bound, generator=generator)
    adapted.peft_config["default"].base_model_name_or_path = base and str(base)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def logprobs(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].log_softmax(-1).numpy()


def largest_gap(model, result):
    """Between a result's logprobs and the model's own, for the same tokens."""
    prompt, output = result.prompt_token_ids, result.outputs[0]
    expected = logprobs(model, prompt + output.token_ids)[len(prompt) - 1 :]
    return max(
        abs(entry.logprob - row[token])
        for scores, row in zip(output.logprobs, expected, strict=False)
        for token, entry in scores.items()
    )
