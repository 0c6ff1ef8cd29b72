"""Triton kernels. Importing one of these modules imports Triton, so the package itself imports nothing."""
