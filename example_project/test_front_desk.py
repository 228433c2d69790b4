from front_desk import FrontDesk
from PIL import Image

from pytest_leakage import ProbeSet


def test_front_desk_identifies_an_enrolled_visitor(leakage_detector, leakage_embedder):
    first, second, _ = ProbeSet.drawn_faces(per_group=1).items
    desk = FrontDesk(leakage_detector, leakage_embedder)
    desk.enroll_visitor("first visitor", first)
    desk.enroll_visitor("second visitor", second)

    assert desk.identify_visitor(second) == "second visitor"
    assert desk.identify_visitor(Image.new("RGB", (112, 112))) is None
