"""Result models: the JSON that the commands print and the objects that the SDK returns."""
