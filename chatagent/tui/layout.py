"""Decides which sidebars are visible, from the screen width, the user's preference and the focus."""

from typing import NamedTuple

from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from chatagent.config.settings import Config

_MIN_SPLIT_WIDTH = 110  # On a narrower screen, a focused sidebar takes the full width.


class Sidebar(NamedTuple):
    """A collapsible column beside the transcript.

    Attributes:
        container: The widget that holds the sidebar's panes.
        config_key: The setting that stores the user's preference to show or hide the sidebar.
        min_screen_width: The screen width, in columns, below which the sidebar shows only while focused.
        auto_show_width: The screen width from which the sidebar shows if the user has no preference.
    """

    container: Vertical
    config_key: str
    min_screen_width: int
    auto_show_width: int


class PaneLayout(Horizontal):
    """The main screen's three columns: the thread list, the conversation and the timeline."""

    def __init__(self, left: Vertical, middle: Vertical, right: Vertical, config: Config) -> None:
        super().__init__(left, middle, right, id="panes")
        self.middle = middle
        self.left, self.right = (
            Sidebar(left, "show_threads", 136, 180),
            Sidebar(right, "show_timeline", 110, 110),
        )
        self._preferences = {self.left: config.show_threads, self.right: config.show_timeline}
        self.screen_width = 0

    def set_preference(self, sidebar: Sidebar, is_visible: bool) -> bool:
        """Record the user's preference for `sidebar`, and return whether it changed.

        The preference is ignored if the screen is too narrow to dock the sidebar.
        """
        if has_changed := self.screen_width >= sidebar.min_screen_width and is_visible != self._is_docked(
            sidebar
        ):
            self._preferences[sidebar] = is_visible
        return has_changed

    def update_visibility(self, focused: Widget | None, maximize_middle: bool) -> bool:
        """Show the sidebars that are docked or contain `focused`, and return whether a hidden one appeared.

        With `maximize_middle`, only a sidebar that contains `focused` is shown.
        """
        sidebars, focus_ancestors = (self.left, self.right), focused.ancestors if focused else ()
        previously_hidden = [sidebar for sidebar in sidebars if not sidebar.container.display]
        for sidebar in sidebars:
            sidebar.container.display = sidebar.container in focus_ancestors or (
                self._is_docked(sidebar) and not maximize_middle
            )
        self.set_class(
            self.screen_width < _MIN_SPLIT_WIDTH and any(sidebar.container.display for sidebar in sidebars),
            "-sidebar-only",
        )
        return any(sidebar.container.display for sidebar in previously_hidden)

    def _is_docked(self, sidebar: Sidebar) -> bool:
        """Return whether `sidebar` stays visible without the focus."""
        preference = self._preferences[sidebar]
        return (
            self.screen_width >= (sidebar.auto_show_width if preference is None else sidebar.min_screen_width)
            and preference is not False
        )
