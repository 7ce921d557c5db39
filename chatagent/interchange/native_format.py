"""The constants of chatagent's JSON export format, shared by its importer and its exporter."""

FORMAT_VERSION = 1
MESSAGE_CHANNELS = ("messages", "window")  # exported as splices of the parent checkpoint's lists
