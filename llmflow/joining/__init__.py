"""`llmflow join`, which runs beside an engine. It needs no configuration file, database or Django."""
