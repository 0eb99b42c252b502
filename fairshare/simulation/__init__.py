"""The real scheduler against models of the engines, to try shares and settings before applying them."""
