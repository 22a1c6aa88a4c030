"""A window that displays an environment. Gymnasium's own windows leave close events to the caller."""

import os
import sys
import time
from types import ModuleType
from typing import Any

from zoo.agents.video import get_frame_rate, render_frame
from zoo.envs.config import Env


class WindowClosedError(Exception):
    """The user closed the window, or pressed Escape in it."""


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ["DISPLAY", "WAYLAND_DISPLAY"]))


class DisplayWindow:
    def __init__(self, title: str) -> None:
        self._title = title
        self._screen: Any = None
        self._viewer: Any = None
        self._is_closed = False
        self._next_frame_time = 0.0

    def show(self, env: Env) -> None:
        """Display the current frame and handle window events. Call it after each reset and step."""
        viewer = getattr(getattr(env.unwrapped, "mujoco_renderer", None), "viewer", None)
        if env.render_mode == "rgb_array":
            self._draw_frame(env)
            self._limit_frame_rate(env)
        elif viewer is not None:
            self._install_mujoco_callbacks(viewer)
            self._limit_frame_rate(env)
        if (pygame := sys.modules.get("pygame")) and pygame.display.get_init():
            self._handle_pygame_events(pygame)
        if self._is_closed:
            raise WindowClosedError

    def close(self) -> None:
        if self._screen:
            sys.modules["pygame"].display.quit()

    def _draw_frame(self, env: Env) -> None:
        import pygame

        surface = pygame.surfarray.make_surface(render_frame(env).swapaxes(0, 1))
        if not (self._screen and pygame.display.get_init() and self._screen.get_size() == surface.get_size()):
            self._screen = pygame.display.set_mode(surface.get_size())
        self._screen.blit(surface, (0, 0))
        pygame.display.flip()

    def _limit_frame_rate(self, env: Env) -> None:
        time.sleep(max(0.0, self._next_frame_time - time.monotonic()))
        self._next_frame_time = time.monotonic() + 1 / get_frame_rate(env)

    def _handle_pygame_events(self, pygame: ModuleType) -> None:
        if pygame.display.get_caption()[:1] != (self._title,):
            pygame.display.set_caption(self._title)
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                self._is_closed = True

    def _install_mujoco_callbacks(self, viewer: Any) -> None:
        """By default, the viewer destroys its window on a close request and then renders into it."""
        if viewer is self._viewer:
            return
        import glfw

        def close(window: Any) -> None:
            glfw.set_window_should_close(window, False)
            self._is_closed, viewer._paused = True, False

        def on_key(window: Any, key: int, *rest: int) -> None:
            if key == glfw.KEY_ESCAPE:
                close(window)
            else:
                viewer._key_callback(window, key, *rest)

        self._viewer = viewer
        glfw.set_window_title(viewer.window, self._title)
        glfw.set_window_close_callback(viewer.window, close)
        glfw.set_key_callback(viewer.window, on_key)
