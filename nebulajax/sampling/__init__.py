"""Sampling by shared noise (Daliri, Musco and Suresh, arXiv 2408.07978).

A token is `argmax(transform(logits) + noise)`, with Gumbel noise that depends only on the
request's key, the position and the token id. That is an exact sample, and a draft that uses the
same noise tends to pick the same token. So verifying is comparing ids, and the text does not
depend on the draft, the depth or the batch.
"""
