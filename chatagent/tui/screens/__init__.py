"""The modal dialogs that open over the main screen."""
