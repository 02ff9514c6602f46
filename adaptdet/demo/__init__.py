"""A synthetic scene that the package draws itself, for the offline demo and for tests. It is no benchmark."""

from adaptdet.demo.scene import DemoScene, make_demo_scene, small_scene

__all__ = ["DemoScene", "make_demo_scene", "small_scene"]
