"""The OpenAI-style API, and the process that runs the model behind it."""
