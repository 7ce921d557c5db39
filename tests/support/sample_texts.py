"""Sample message texts that several test modules share."""

# Rich markup, terminal control sequences and non-ASCII text, all of which must be displayed as plain text.
MARKUP_AND_CONTROL_TEXT = "[/] [bold]x \x1b]52;c;AAAA\x07 \x1b[2J \x9b31m 🙂 你好 привет"
