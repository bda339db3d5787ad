"""OpenAI's protocol: the bodies of its requests, and the rendering of its replies."""
