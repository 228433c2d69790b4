"""The reference study's embedder, which L2-normalizes its vectors."""

from pytest_leakage.models import HuggingFace

vit = HuggingFace("google/vit-base-patch16-224-in21k", normalize=True)
