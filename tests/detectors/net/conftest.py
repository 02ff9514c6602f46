import pytest

from adaptdet import load
from adaptdet.demo import small_scene
from adaptdet.scene.camera import Camera


@pytest.fixture(scope="module")
def frame():
    return next(iter(small_scene()[0].select([20]))).image


@pytest.fixture(scope="module")
def net():
    net = load("net", zoom=0.8, floor=0.05).with_calibration(1.5, 0.5)
    return net.with_camera(Camera().with_frame_size(240, 180))


@pytest.fixture(scope="module")
def int8_net(net):
    return net.to_int8(image.numpy() for _, image in small_scene()[0].spread(4))
