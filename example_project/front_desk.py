"""A small face product: a front desk that recognises returning visitors.

It stores one embedding per visitor and no image. The embeddings can still leak attributes.
"""

import numpy as np

MODEL = "microsoft/resnet-18"
MATCH_THRESHOLD = 0.97


class FrontDesk:
    def __init__(self, detector, embedder):
        self._detector, self._embedder = detector, embedder
        self._templates = {}

    def enroll_visitor(self, name, image):
        vector = self._embed_face(image)
        if vector is None:
            raise ValueError("no face was detected in image")
        self._templates[name] = vector

    def identify_visitor(self, image):
        """Return the name of the matching visitor, or None if there is no face or no match."""
        vector = self._embed_face(image)
        if vector is None or not self._templates:
            return None
        similarities = {
            name: float(template @ vector) for name, template in self._templates.items()
        }
        best_match = max(similarities, key=similarities.get)
        return best_match if similarities[best_match] >= MATCH_THRESHOLD else None

    def _embed_face(self, image):
        (face,) = self._detector([image])
        if face is None:
            return None
        (vector,) = self._embedder([image.crop(face.box)])
        return vector / np.linalg.norm(vector)
