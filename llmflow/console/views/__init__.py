"""One module for each subject. Reads start from `visible_to`, and writes call the services."""
