"""The HTML report, its text summary, and its plots. Imports no Keras."""
