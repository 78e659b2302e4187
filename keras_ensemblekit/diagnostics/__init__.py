"""Detection of label issues and of training problems, on arrays. Imports no Keras."""
