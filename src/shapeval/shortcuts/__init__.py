"""The shortcut search: concepts of the last feature map, tested by pasting and removing their crops."""
