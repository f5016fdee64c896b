"""Code shared by HTTP API targets, and the codecs of OpenAI's three APIs."""
