"""One module for each page and its dialogs. Reads start from `visible_to`, and writes call services."""
