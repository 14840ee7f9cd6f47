"""The `Updater`, its step and what feeds it."""
