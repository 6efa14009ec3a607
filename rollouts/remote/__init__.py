"""A model behind an OpenAI-compatible URL, which plays an environment in place of the policy."""
