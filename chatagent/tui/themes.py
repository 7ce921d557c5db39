"""The Textual themes that the app registers. The first is the default."""

from textual.theme import Theme

THEMES = [
    Theme(
        "chatagent-dark", primary="#7aa2f7", secondary="#9d7cd8", accent="#4fc1b0", warning="#e0af68",
        error="#f7768e", success="#9ece6a", foreground="#d5d9e4", background="#16181f", surface="#1e212b",
        panel="#2a2e3b",
    ),
    Theme(
        "chatagent-light", primary="#2e5bcc", secondary="#7847bd", accent="#0c7d70", warning="#a15c07",
        error="#c22a45", success="#3a7d20", foreground="#262a33", background="#fcfcfa", surface="#f0f0ec",
        panel="#e0e1dd", dark=False,
    ),
]  # fmt: skip
