"""Random heads, written and run by the packages that define them.

Both pin an older transformers, so they are installed with `--no-deps`. Their code for loading data
and for training is then stood in for.
"""

import functools
import importlib
import importlib.util
import json
import sys
import types
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import families, hf

KINDS = ["dflash", "dspark", "eagle3", "mtp"]
TAPS, BLOCK = [1, 2, 3], 6
LAYERS = hf.SMALL | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}


def reference(name):
    package = name.partition(".")[0]
    if package not in sys.modules:
        if not (found := importlib.util.find_spec(package)):
            pytest.skip("pip install --no-deps -r tests/oracles.txt")
        (folder,) = found.submodule_search_locations
        for own in (package, f"{package}.models"):  # Their `__init__` imports everything.
            sys.modules[own] = types.ModuleType(own)
            sys.modules[own].__path__ = [folder + own.removeprefix(package).replace(".", "/")]
        for own in ("eagle3", "dspark", "mtp") * (package == "speculators"):
            sys.modules[f"{package}.models.{own}"] = module = types.ModuleType(own)
            module.__path__ = [f"{folder}/models/{own}"]
    with mock.patch.object(torch, "compile", lambda function=None, **_: function or (lambda e: e)):
        return importlib.import_module(name)


def _randomized(module):
    generator = torch.Generator().manual_seed(1)
    for tensor in module.state_dict().values():
        bound = 2 / tensor.shape[-1] ** 0.5
        tensor.uniform_(*(0.5, 1.5) if tensor.ndim == 1 else (-bound, bound), generator=generator)
    return module.eval().requires_grad_(False)


def _save(folder, config, tensors, form="safetensors"):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    if form == "safetensors":
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
    else:
        torch.save(tensors, folder / "pytorch_model.bin")
    return str(folder)


def _causal(size):
    return torch.full((size, size), -torch.inf).triu(1)[None, None]


class Pair:
    """`logits(tokens, proposals)` are the head's for the token after both."""

    def __init__(self, kind, folder):
        hybrid = functools.partial(families.random_model, "qwen3.5")
        self.model = hybrid() if kind == "mtp" else hf.random_model("qwen3", num_hidden_layers=3)
        self.model.requires_grad_(False)
        self.embed, self.target = self.model.model.embed_tokens, str(folder / "target")
        hf.save(self.model, folder / "target")
        self.head, self.logits = getattr(self, f"_{kind}")(folder / "head")

    def _states(self, tokens):
        return self.model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states

    def _taps(self, tokens):
        return torch.cat([self._states(tokens)[each] for each in TAPS], dim=-1)

    def _backbone(self, **changes):
        own = {"target_layer_ids": [each - 1 for each in TAPS], "mask_token_id": 260}
        config = transformers.Qwen3Config(
            **LAYERS | changes, num_target_layers=3, block_size=BLOCK, dflash_config=own
        )
        head = _randomized(reference("dflash.model").DFlashDraftModel(config))

        @functools.lru_cache(maxsize=1)
        def slots(*tokens):
            block = self.embed(torch.tensor([[tokens[-1]] + [260] * (BLOCK - 1)]))
            positions = torch.arange(len(tokens) - 1 + BLOCK)[None]
            return head(positions, noise_embedding=block, target_hidden=self._taps(tokens))[0]

        return config.to_dict(), head.state_dict(), slots

    def _dflash(self, folder):
        config, tensors, slots = self._backbone(
            layer_types=["sliding_attention", "full_attention"],
            use_sliding_window=True,
            sliding_window=20,
        )
        saved = _save(folder, config | {"architectures": ["DFlashDraftModel"]}, tensors)
        return saved, lambda tokens, more: self.model.lm_head(slots(*tokens)[1 + len(more)])

    def _dspark(self, folder):
        config, tensors, slots = self._backbone()
        parts = reference("speculators.models.dspark.model_definitions")
        sizes = {"verifier_vocab_size": 267, "draft_vocab_size": 267, "hidden_size": 48}
        markov = parts.MarkovHead(markov_rank=32, **sizes)
        own = {"markov_head": markov, "confidence_head": parts.ConfidenceHead(80)}
        own = _randomized(torch.nn.ModuleDict(own | {"lm_head": torch.nn.Linear(48, 267, False)}))
        config |= config.pop("dflash_config") | {"architectures": ["Qwen3DSparkModel"]}

        def logits(tokens, more):
            slot, previous = slots(*tokens)[len(more)], torch.tensor([*tokens, *more][-1])
            seen = torch.cat([slot, markov.prev_embeddings(previous)])
            self.confidence = own.confidence_head(seen).sigmoid()
            return own.lm_head(slot) + markov.block_bias(
                prev_token_ids=previous, hidden_states=slot
            )

        return _save(folder, config | {"markov_rank": 32}, tensors | own.state_dict()), logits

    def _chain(self, first, step, output):
        def logits(tokens, more):
            features = first(tokens)
            for count in range(len(more) + 1):
                embedded = self.embed(torch.tensor([[*tokens[1:], *more[:count]]]))
                last = step(embedded, features, torch.arange(features.shape[1])[None])[:, -1:]
                features = torch.cat([features, last], dim=1)
            return output(last[0, 0])

        return logits

    def _eagle3(self, folder):
        config = transformers.LlamaConfig(**LAYERS | {"num_hidden_layers": 1})
        config._attn_implementation = "eager"  # noqa: SLF001
        parts, llama = (
            reference("speculators.models.eagle3.model_definitions"),
            transformers.models.llama,
        )
        own = {
            "midlayer": parts.LlamaDecoderEagle3FirstLayer(config, 0, norm_before_residual=True),
            "fc": torch.nn.Linear(3 * 48, 48, False),
            "norm": llama.modeling_llama.LlamaRMSNorm(48),
            "lm_head": torch.nn.Linear(48, 200, False),
        }
        own, rotary = (
            _randomized(torch.nn.ModuleDict(own)),
            llama.modeling_llama.LlamaRotaryEmbedding(config),
        )
        ids = torch.randperm(267, generator=torch.Generator().manual_seed(0))[:200].sort().values

        def step(embedded, features, positions):
            mask, rotation = _causal(positions.shape[1]), rotary(features, positions)
            both = torch.cat([embedded, features], dim=-1)
            return own.midlayer(both, attention_mask=mask, position_embeddings=rotation)

        def output(state):
            return torch.full([267], -torch.inf).index_put([ids], own.lm_head(own.norm(state)))

        settings = {"draft_vocab_size": 200, "norm_before_residual": True}
        settings["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [n - 1 for n in TAPS]}
        tensors = own.state_dict() | {"d2t": ids - torch.arange(200), "t2d": torch.ones(267) > 0}
        saved = _save(folder, config.to_dict() | settings, tensors, form="pytorch")
        return saved, self._chain(lambda tokens: own.fc(self._taps(tokens)), step, output)

    def _mtp(self, folder):
        config, parts = self.model.config, reference("speculators.models.mtp.model_definitions")
        config._attn_implementation = "eager"  # noqa: SLF001
        layer = _randomized(
            parts.Qwen35MTPLayer(config, config.layer_types.index("full_attention"))
        )
        names = {"hidden_layernorm": "pre_fc_norm_hidden", "input_proj": "fc"}
        names |= {"token_layernorm": "pre_fc_norm_embedding", "final_layernorm": "norm"}
        path = folder.with_name("target") / "model.safetensors"
        tensors = {name: e.clone() for name, e in safetensors.torch.load_file(path).items()}
        for name, tensor in layer.state_dict().items():
            module, _, rest = name.partition(".")
            tensors[f"mtp.{names.get(module, f'layers.0.{module}')}.{rest}"] = tensor
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
        hf.edit_json(path.with_name("config.json"), mtp_num_hidden_layers=1)

        def step(embedded, features, positions):
            rotation = self.model.model.rotary_emb(features, positions[None].expand(3, 1, -1))
            return layer(features, embedded, _causal(positions.shape[1]), None, rotation)

        return self.target, self._chain(lambda e: self._states(e)[-1], step, self.model.lm_head)
