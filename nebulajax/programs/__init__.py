"""The compiled jobs: what they compute, their buckets and inputs, and their cache."""
