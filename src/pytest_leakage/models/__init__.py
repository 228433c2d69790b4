"""Built-in detectors and embedders. None imports its library until it is first called."""

from pytest_leakage.models.arcface import ArcFace
from pytest_leakage.models.facenet import FaceNet
from pytest_leakage.models.huggingface import HuggingFace
from pytest_leakage.models.mtcnn import MTCNN
from pytest_leakage.models.onnx_embedder import ONNX
from pytest_leakage.models.scrfd import SCRFD
from pytest_leakage.models.yunet import YuNet

__all__ = ["MTCNN", "ONNX", "SCRFD", "ArcFace", "FaceNet", "HuggingFace", "YuNet"]
