"""The contract that each engine fulfils, and a folder for each engine."""
