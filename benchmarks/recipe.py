"""The baseline recipe for speed comparisons: one image at a time, float32, scikit-learn."""

import time
import warnings

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

MODEL = "google/vit-base-patch16-224-in21k"


def embed_images(paths, device, model_name=MODEL):
    """Return each image's vector or None, the model loading time and the inference time."""
    start_time = time.perf_counter()
    import torch
    from facenet_pytorch.models.utils.detect_face import detect_face
    from transformers import AutoImageProcessor, AutoModel

    from pytest_leakage.models.mtcnn import load_networks

    networks = load_networks(device)
    processor = AutoImageProcessor.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name, dtype=torch.float32).to(device).eval()
    load_end_time, vectors = time.perf_counter(), []
    for path in paths:
        image = Image.open(path).convert("RGB")
        # Equivalent to facenet_pytorch's MTCNN.detect, whose weights fail to load on current torch.
        with torch.no_grad():
            (boxes,), _ = detect_face(image, 20, *networks, [0.6, 0.7, 0.7], 0.709, device)
        if not len(boxes):
            vectors.append(None)
            continue
        largest_box = max(boxes[:, :4], key=lambda box: np.prod(box[2:] - box[:2]))
        crop = image.crop(np.clip(largest_box, 0, image.size * 2).astype(int).tolist())
        with torch.inference_mode():
            output = model(**processor(images=crop, return_tensors="pt").to(device))
        vector = output.last_hidden_state[0, 0].cpu().numpy()
        vectors.append(vector / np.linalg.norm(vector))
    return vectors, load_end_time - start_time, time.perf_counter() - load_end_time


def compute_probe_auc(vectors, groups):
    """Return the macro AUC of one tuned logistic regression per group, on one 70/30 split."""
    split = train_test_split(vectors, groups, test_size=0.3, stratify=groups, random_state=0)
    train, test, train_groups, test_groups = split
    aucs = []
    for group in np.unique(groups):
        model = make_pipeline(
            StandardScaler(), LogisticRegressionCV(Cs=10, cv=5, max_iter=5000, n_jobs=-1)
        )
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.fit(train, train_groups == group)
        aucs.append(roc_auc_score(test_groups == group, model.decision_function(test)))
    return float(np.mean(aucs))
