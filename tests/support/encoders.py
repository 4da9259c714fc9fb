"""Small random models that embed or score, saved by sentence-transformers itself."""

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers.processors import TemplateProcessing

from nebulajax.models.loading.built_in import byte_tokenizer
from tests.support import families, hf

MAX_TOKENS = 200
BERT = {"hidden_size": 64, "intermediate_size": 40, "num_attention_heads": 2, "vocab_size": 272}
BERT |= {"num_hidden_layers": 2, "max_position_embeddings": 210, "pad_token_id": 258}
ENDS = {"bos_token_id": 256, "eos_token_id": 257, "cls_token_id": 256, "sep_token_id": 257}
CONFIGS = {
    "bert": BERT,
    "xlm-roberta": BERT | {"type_vocab_size": 1, "max_position_embeddings": 470},
    "modernbert": BERT | ENDS | {"num_hidden_layers": 4, "local_attention": 10},
    "qwen3": hf.SMALL,
}


def _save_transformer(kind, folder, auto, **changes):
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        bounds = families.bounds(name.replace("LayerNorm", "norm"), tensor, is_offset=False)
        tensor.data.uniform_(*bounds, generator=generator)
    model.save_pretrained(folder)
    backend = type(byte_tokenizer().backend).from_str(byte_tokenizer().backend.to_str())
    second = "$B:1 <|end|>:1" if kind == "bert" else "$B <|end|>"
    backend.post_processor = TemplateProcessing(
        single="<|turn|> $A <|end|>",
        pair=f"<|turn|> $A <|end|> {second}",
        special_tokens=[(name, backend.token_to_id(name)) for name in ("<|turn|>", "<|end|>")],
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        model_max_length=MAX_TOKENS,
        model_input_names=names,
    ).save_pretrained(folder)


def save_embedder(kind, folder, pooling="mean", *, dense=False, normalizes=True, **options):
    _save_transformer(kind, folder / "bare", transformers.AutoModel)
    size = CONFIGS[kind]["hidden_size"]
    steps = [modules.Transformer(str(folder / "bare")), modules.Pooling(size, pooling)]
    torch.manual_seed(0)
    steps += [modules.Dense(steps[1].get_embedding_dimension(), 24)] * dense
    steps += [modules.Normalize()] * normalizes
    model = SentenceTransformer(modules=steps, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


def save_reranker(kind, folder, **changes):
    auto = transformers.AutoModelForSequenceClassification
    _save_transformer(kind, folder, auto, num_labels=1, **changes)
    return CrossEncoder(str(folder), device="cpu")
