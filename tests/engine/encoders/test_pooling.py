"""Embeddings and scores, against sentence-transformers."""

import os
import signal

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from nebulajax import LLM, ConfigError, PoolingParams, RequestError
from tests.support import encoders, hf

pytestmark = pytest.mark.slow

TEXTS = ["A cat sat.", "", " Hello  world \n", "猫 😀 Café", "Dogs bark at night. " * 9, "a"]
LONG = "One more word, " * 400
QUERY = "Which animal?"
EMBEDDERS = {
    "bert": ("bert", {"pooling": ("max", "mean_sqrt_len_tokens", "weightedmean"), "dense": True}),
    "xlm-roberta": ("xlm-roberta", {"prompts": {"q": "query: "}, "default_prompt_name": "q"}),
    "modernbert": ("modernbert", {"pooling": "cls", "normalizes": False}),
    "qwen3": ("qwen3", {"pooling": "lasttoken"}),
}


def embed(llm, texts, **options):
    return np.array([r.outputs.embedding for r in llm.embed(texts, use_tqdm=False, **options)])


def score(llm, query, texts, **options):
    return [result.outputs.score for result in llm.score(query, texts, use_tqdm=False, **options)]


def assert_embeds_as(oracle, name, **options):
    with LLM(name, platform="cpu", **options) as llm:
        ours = embed(llm, [*TEXTS, LONG], truncate_prompt_tokens=-1)
    np.testing.assert_allclose(ours, oracle.encode([*TEXTS, LONG], batch_size=1), atol=1e-4)
    assert ours.std(axis=0).mean() > 1e-3


def assert_scores_as(oracle, name):
    with LLM(name, platform="cpu") as llm:
        ours = score(llm, QUERY, [*TEXTS, LONG], truncate_prompt_tokens=-1)
    np.testing.assert_allclose(
        ours, oracle.predict([(QUERY, t) for t in [*TEXTS, LONG]]), atol=1e-4
    )
    assert np.std(ours) > 1e-3


@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_family_embeds_as_it_declares(name, tmp_path):
    kind, options = EMBEDDERS[name]
    assert_embeds_as(encoders.save_embedder(kind, tmp_path, **options), tmp_path)


def test_plain_xla_gives_the_same(tmp_path):
    assert_embeds_as(encoders.save_embedder("modernbert", tmp_path), tmp_path, kernels="xla")


@pytest.mark.parametrize(
    ("kind", "changes"), [("xlm-roberta", {}), ("modernbert", {"classifier_pooling": "mean"})]
)
def test_a_family_scores(kind, changes, tmp_path):
    assert_scores_as(encoders.save_reranker(kind, tmp_path, **changes), tmp_path)


@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "ibm-granite/granite-embedding-small-english-r2"],
)
def test_a_published_model_embeds(name):
    oracle = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
    assert_embeds_as(oracle, name)


def test_a_published_reranker_scores():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert_scores_as(CrossEncoder(name, device="cpu"), name)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    oracle = encoders.save_embedder("bert", folder)
    with LLM(folder, platform="cpu") as llm:
        yield llm, oracle


def test_dimensions_token_ids_and_cosines(served):
    llm, oracle = served
    whole = oracle.encode(TEXTS)
    cut = whole[:, :8] / np.linalg.norm(whole[:, :8], axis=1, keepdims=True)
    ours = embed(llm, TEXTS, pooling_params=PoolingParams(dimensions=8))
    np.testing.assert_allclose(ours, cut, atol=1e-5)
    ids = oracle.tokenizer(TEXTS[0])["input_ids"]
    np.testing.assert_allclose(embed(llm, ids), whole[:1], atol=1e-5)
    np.testing.assert_allclose(score(llm, TEXTS[0], TEXTS), whole @ whole[0], atol=1e-5)


def test_a_text_has_the_same_embedding_in_any_batch_and_after_a_death(served):
    llm, _ = served
    alone = embed(llm, TEXTS[4])
    os.kill(llm.stats()["encoders"][0]["pid"], signal.SIGKILL)
    np.testing.assert_allclose(embed(llm, TEXTS * 40)[4::6], alone.repeat(40, 0), atol=1e-6)


def test_bad_calls_are_refused(served):
    llm, _ = served
    for call, cause in [
        (lambda: llm.embed(["a", LONG]), "200 tokens, but input 1"),
        (lambda: llm.embed([[5, 6, 7]]), "from the tokenizer of"),
        (lambda: llm.embed("a\ud800"), "surrogate"),
        (lambda: llm.embed("a", pooling_params=PoolingParams(dimensions=65)), "64 at most"),
        (lambda: llm.score(["a", "b"], ["c"] * 3), "2 queries for 3 texts"),
        (lambda: llm.generate("a"), "embed"),
    ]:
        with pytest.raises(RequestError, match=cause):
            call()


def test_what_would_be_left_out_of_a_model_is_refused(tmp_path):
    encoders.save_embedder("bert", tmp_path, dense=True)
    hf.edit_json(tmp_path / "2_Dense" / "config.json", activation_function="torch.nn.Softplus")
    with pytest.raises(ConfigError, match="Softplus is not implemented"):
        LLM(tmp_path, platform="cpu")
