"""The strongest plain alternative: a DataLoader and the libraries' own batching, in float16."""

import os

import numpy as np
import torch
from facenet_pytorch.models.utils.detect_face import detect_face
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from transformers import AutoImageProcessor, AutoModel

from pytest_leakage.models.mtcnn import load_networks


class ImageFiles(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]).convert("RGB"))


class BatchedRecipe:
    """Takes images of one size, as facenet-pytorch's batched detection requires."""

    def __init__(self, model_name, device):
        self.device, self.networks = device, load_networks(device)
        self.dtype = torch.float32 if device == "cpu" else torch.float16
        self.processor = AutoImageProcessor.from_pretrained(model_name, backend="torchvision")
        self.model = AutoModel.from_pretrained(model_name, dtype=self.dtype).to(device).eval()

    @torch.inference_mode()
    def embed_images(self, paths, batch_size):
        """Return the vectors of the detected faces."""
        loader = DataLoader(
            ImageFiles(paths),
            batch_size,
            num_workers=min(os.process_cpu_count(), 8),
            pin_memory=self.device != "cpu",
            multiprocessing_context="fork",  # any other start imports torch again in each worker
        )
        vectors = []
        for batch in loader:
            images = batch.to(self.device, non_blocking=True)
            crops = []
            for image, boxes in zip(images, detect_boxes(self.networks, images), strict=True):
                if len(boxes):
                    box = max(boxes[:, :4], key=lambda box: np.prod(box[2:] - box[:2]))
                    left, top, right, bottom = box.astype(int).clip(0)
                    crops.append(image[top:bottom, left:right].permute(2, 0, 1))
            inputs = self.processor(images=crops, return_tensors="pt", device=self.device)
            hidden = self.model(inputs["pixel_values"].to(self.dtype)).last_hidden_state
            vectors.append(hidden[:, 0].clone())
        return torch.cat(vectors).float().cpu().numpy()


def detect_boxes(networks, images):
    """Run what `MTCNN.detect` runs. That class cannot load its weights on current torch."""
    return detect_face(images, 20, *networks, [0.6, 0.7, 0.7], 0.709, images.device)[0]
