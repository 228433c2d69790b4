"""Inputs and random checkpoints for the tests of the torch adapters."""

import toys

IMAGES = [toys.generate_image(number) for number in range(6)]
CPU_FLOAT32 = {"device": "cpu", "precision": "float32"}
TINY_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
TINY_VISION_CONFIG = {**TINY_CONFIG, "image_size": 32, "patch_size": 8}


def save_vit(directory, seed=0):
    import torch
    import transformers

    torch.manual_seed(seed)
    model = transformers.ViTModel(
        transformers.ViTConfig(**TINY_VISION_CONFIG), add_pooling_layer=False
    )
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model.eval(), processor


def compute_cosines(first, second):
    import torch

    return torch.cosine_similarity(torch.as_tensor(first), torch.as_tensor(second)).numpy()


def save_overflowing_vit(directory):
    """Save a ViT whose patch embedding exceeds float16's range, except on mid-grey images."""
    model, _ = save_vit(directory)
    model.embeddings.patch_embeddings.projection.weight.data *= 5e5
    model.save_pretrained(directory)
