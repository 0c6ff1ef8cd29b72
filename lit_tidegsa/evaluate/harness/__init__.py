"""Benchmarks through EleutherAI's lm-eval. It is an optional extra, which `suites` and `selection` do not need."""
